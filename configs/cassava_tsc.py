# For long-tailed data: KCL, then TSC, then a linear classifier on balanced batches. Not run at full scale.
# The encoder starts from ImageNet and takes cassava_supcon's steps, so its optimiser is that recipe's, and the key
# encoder follows faster than in TSC's 400-epoch runs (0.999).
_base_ = "_base_/cassava.py"
custom_imports = dict(imports=["mmconsistent.contrastive"])

data = dict(hard_images=200)
batches = dict(views=2, sampling="natural")
model = dict(
    type="ContrastiveClassifier",
    method=dict(type="TSC", k=6, temperature=0.07, target_weight=0.2, queue_size=4096, momentum=0.99),
    head=dict(batch_norm=True),
)
lr_schedule = dict(warmup_share=0.05, cosine_floor=0.01)
stages = dict(
    kcl=dict(epochs=9, model=dict(objective="contrast"), evaluate=False),
    tsc=dict(epochs=9, model=dict(objective="targeted"), evaluate=False),
    classifier=dict(
        epochs=10,
        model=dict(objective="classify", encoder="frozen"),
        batches=dict(type="FeatureBatches", batch_size=128, sampling="balanced"),
        optim_wrapper=dict(optimizer=dict(lr=1e-3)),
    ),
)
