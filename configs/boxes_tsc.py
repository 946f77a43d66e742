# For long-tailed classes: KCL, then TSC, on crops of the labelled fold's boxes. Not run at full scale.
# Give data.percent and data.fold the detector's values. The last stage only measures what was learned.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.contrastive"])

data = dict(type="BoxData", root="data/coco", image_size=128, percent=10, fold=1)
batches = dict(
    type="ImageBatches",
    batch_size=256,
    micro_batches=4,
    views=2,
    sampling="natural",
    augment=dict(
        crop_area=[0.5, 1.0],
        crop_aspect=4 / 3,
        flip=0.5,
        brightness=0.4,
        contrast=0.4,
        saturation=0.4,
        hue=0.1,
        jitter=0.8,
        grey=0.2,
    ),
)
model = dict(
    type="ContrastiveClassifier",
    # The detector keeps batch norm's statistics fixed, and those of crops would not suit whole images.
    backbone=dict(type="TimmBackbone", name="resnet50.tv_in1k", norm_eval=True),
    method=dict(type="TSC", temperature=0.07, queue_size=16384, momentum=0.99),
    head=dict(batch_norm=True),
)
evaluator = dict(type="ClassificationEvaluator", main_score=None)  # validation labels must not pick the backbone

optim_wrapper = dict(type="AmpOptimWrapper", optimizer=dict(type="Adam", lr=5e-5))
lr_schedule = dict(warmup_share=0.1, cosine_floor=0.01)
train_cfg = dict(val_interval=1000, checkpoint_interval=250, log_interval=25)
stages = dict(
    contrast=dict(epochs=10, model=dict(objective="contrast"), evaluate=False),
    targeted=dict(epochs=10, model=dict(objective="targeted"), evaluate=False),
    classifier=dict(
        epochs=10,
        model=dict(encoder="frozen"),
        batches=dict(type="FeatureBatches", batch_size=32, sampling="balanced"),
        optim_wrapper=dict(optimizer=dict(lr=1e-3)),
    ),
)
