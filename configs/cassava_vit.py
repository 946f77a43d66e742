# ViT-B/16 from ImageNet-21k at 384 px: the last 10 blocks, focal loss with oversampling. Not run at full scale.
# docs/classification.md has the settings of the full and linear modes.
_base_ = "_base_/cassava.py"

data = dict(image_size=384)
batches = dict(
    batch_size=64,
    micro_batches=4,
    sampling="weighted",
    balance_power=1.0,
    mixup=0.2,
    # Near-whole images: a 384 crop of 512 pixels keeps 56% and can lose the lesion.
    augment=dict(jitter=0.0, rand_augment="rand-n2-m9-mstd0.5-inc1-p1.0", cutout=dict(count=1, side=50 / 384)),
)
model = dict(
    backbone=dict(name="vit_base_patch16_224.augreg_in21k"),
    head=dict(hidden=128, activation="gelu", hidden_dropout=0.2),
    focal_gamma=2.0,
)
optim_wrapper = dict(optimizer=dict(lr=3e-5))
lr_schedule = dict(warmup_share=0.05, cosine_floor=0.1)
stages = dict(finetune=dict(epochs=10, model=dict(encoder="partial", blocks=10)))
