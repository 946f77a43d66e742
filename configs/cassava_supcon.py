# EfficientNet-B3 at 512 px: a cross-entropy warm-up, SupCon, then a classifier on the frozen encoder.
# Not run at full scale. Each technique has its own switch: see docs/classification.md.
_base_ = "_base_/cassava.py"
custom_imports = dict(imports=["mmconsistent.contrastive"])

data = dict(hard_images=200)
batches = dict(
    augment=dict(cutout=dict(along_veins=True)),
    subclusters=dict(clusters=5, fill="smallest", backbone="resnet18.tv_in1k"),
)
model = dict(
    type="ContrastiveClassifier",
    method=dict(type="SupCon", temperature=0.12),
    grid_pooling=dict(channels=512, cells=4),
    head=dict(input_dropout=0.7, batch_norm=True, hidden=1000, hidden_dropout=0.7),
)
stages = dict(
    warmup=dict(epochs=3, model=dict(objective="warmup"), evaluate=False),
    supcon=dict(epochs=15, model=dict(objective="contrast"), evaluate=False),
    classifier=dict(
        epochs=10,
        model=dict(objective="classify", encoder="frozen"),
        batches=dict(type="FeatureBatches", batch_size=128, sampling="balanced", smote=True, soft_labels=False),
        lr_schedule=dict(cosine_floor=1 / 30),  # from 3e-4 to 1e-5
    ),
)
