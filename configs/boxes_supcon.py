# SupCon on the boxes of a detection set, to export as the backbone of consistent_teacher_coco10. Not run at full scale.
# Give data.percent, data.fold and the image size the detector's values. data.pseudo_boxes adds what `predict` found.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.contrastive"])

data = dict(type="SceneData", root="data/coco", image_size=1333, short_side=800, percent=10, fold=1)
batches = dict(
    type="WindowBatches",
    batch_size=64,
    micro_batches=4,
    window=384,
    zoom=[0.5, 1.4],
    augment=dict(flip=0.5, brightness=0.3, contrast=0.3, saturation=0.3, jitter=0.8),
)
model = dict(
    type="BoxContrast",
    # With fixed statistics, the maps that are trained are the very maps that the detector gets.
    backbone=dict(type="TimmBackbone", name="resnet50.tv_in1k", frozen_stages=1, norm_eval=True),
    channels=128,
    projector=dict(hidden=512, batch_norm=True),
    method=dict(type="SupCon", temperature=0.1),
)
evaluator = dict(type="BoxEvaluator", window=384)

optim_wrapper = dict(
    type="AmpOptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=1e-4),
    lr_factors=dict(backbone=0.05),
    max_grad_norm=5,
)
lr_schedule = dict(warmup_share=0.1, cosine_floor=0.01)
train_cfg = dict(val_interval=1000, checkpoint_interval=250, log_interval=25)
stages = dict(contrast=dict(epochs=8))
