# UniCLR on a plain folder of images, with the release's settings but from ImageNet weights and at batch 256.
# Not run at full scale. model.backbone.weights=None starts from nothing.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.contrastive"])

data = dict(type="UnlabeledData", root="data/unlabeled", image_size=224)
batches = dict(
    type="UnlabeledBatches",
    batch_size=256,
    micro_batches=8,
    augment=dict(
        source_scale=2.0,
        crop_area=[0.08, 1.0],
        crop_aspect=4 / 3,
        flip=0.5,
        brightness=0.4,
        contrast=0.4,
        saturation=0.2,
        hue=0.1,
        jitter=0.8,
        grey=0.2,
        blur=[1.0, 0.1],
        solarise=[0.0, 0.2],
    ),
)
model = dict(
    type="UniCLR",
    backbone=dict(type="TimmBackbone", name="resnet50.tv_in1k"),
    variant="SimAffinity",
    temperature=1.0,
)
evaluator = dict(type="UnlabeledEvaluator")

optim_wrapper = dict(
    type="AmpOptimWrapper",
    optimizer=dict(type="LARS", lr=0.6, momentum=0.9, weight_decay=1e-6),  # 0.6 for every 256 images of the batch
    decay_norms_and_biases=False,
)
lr_schedule = dict(warmup_share=0.1, cosine_floor=0.0)
train_cfg = dict(val_interval=1000, checkpoint_interval=250, log_interval=25)
stages = dict(uniclr=dict(epochs=100))
