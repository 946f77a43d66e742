# IIC as released for CIFAR-10's 5 known and 5 new classes. Not run at full scale.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.openworld"])

data = dict(type="DiscoveryData", root="data/cifar10", image_size=32, new_classes=5)
batches = dict(
    type="DiscoveryBatches",
    batch_size=512,
    augment=dict(
        crop_area=[0.5, 1.0],
        crop_aspect=4 / 3,
        flip=0.5,
        brightness=0.4,
        contrast=0.4,
        saturation=0.4,
        hue=0.1,
        jitter=0.6,
        solarise=[0.1],
    ),
    small_augment=dict(crop_area=[0.3, 0.8]),
)
model = dict(
    type="Discoverer",
    backbone=dict(type="TimmBackbone", name="resnet18_cifar", weights=None),
    inter_weight=0.05,
    intra_weight=0.01,
)
evaluator = dict(type="DiscoveryEvaluator")

optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.4, momentum=0.9, weight_decay=1.5e-4))
lr_schedule = dict(warmup_share=0.02, warmup_start=0.0025, cosine_floor=0.0025)
train_cfg = dict(val_interval=2000, checkpoint_interval=1000)
stages = dict(
    known=dict(
        epochs=200,
        batches=dict(batch_size=256, with_unlabeled=False, large_views=1, small_views=0),
        optim_wrapper=dict(optimizer=dict(lr=0.1, weight_decay=1e-4)),
    ),
    discover=dict(epochs=500),
)
