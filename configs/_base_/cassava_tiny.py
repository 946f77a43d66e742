# What the recipes for a CPU share. Their measured scores are in docs/classification.md.
_base_ = "cassava.py"

data = dict(image_size=128)
batches = dict(batch_size=32, micro_batches=1)
model = dict(backbone=dict(name="mobilenetv4_conv_small.e2400_r224_in1k"), head=dict(batch_norm=True))

optim_wrapper = dict(optimizer=dict(lr=1e-3))
lr_schedule = dict(warmup_share=0.1, cosine_floor=0.01)

# Every recipe ends with this stage: a linear classifier on the frozen encoder's stored features.
_classifier = dict(
    epochs=20,
    model=dict(encoder="frozen"),
    batches=dict(type="FeatureBatches", batch_size=128, sampling="balanced"),
    optim_wrapper=dict(optimizer=dict(lr=1e-3)),
)
