# Distribution matching with both constraints, as released for CIFAR-10 at 10 images a class. Not run at full scale.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.openworld"])

data = dict(type="SampleData", root="data/cifar10", image_size=32)
batches = dict(type="DistillationBatches", batch_size=256)
model = dict(
    type="Distiller",
    image_size=32,
    per_class=10,
    backbone=dict(type="TimmBackbone", name="convnet3", weights=None),
    guide_backbone=dict(type="TimmBackbone", name="resnet18_cifar", weights=None),
    guides=3,
    pupils=5,
    centralisation_weight=0.05,
    covariance_weight=0.01,
)
evaluator = dict(type="DistillationEvaluator")

optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.01, momentum=0.9, weight_decay=5e-4))
train_cfg = dict(checkpoint_interval=1000)
# An epoch of the last two stages is one step.
stages = dict(
    guides=dict(epochs=40, model=dict(trains="guides"), batches=dict(kind="real"), evaluate=False),
    distil=dict(
        epochs=20_000,
        model=dict(trains="images"),
        batches=dict(kind="by_class"),
        optim_wrapper=dict(optimizer=dict(lr=1.0, momentum=0.5, weight_decay=0.0)),
        evaluate=False,
    ),
    pupils=dict(
        epochs=1000,
        model=dict(trains="pupils"),
        batches=dict(kind="synthetic"),
        lr_schedule=dict(milestone_shares=[0.5]),
    ),
)
