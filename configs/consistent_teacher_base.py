# For one GPU and a user's own data: the paper's network, with the optimiser and the additions that help short runs.
# --data-root is a data set in any format. Not run at full scale.
_base_ = "_base_/consistent_teacher.py"

data = dict(_delete_=True, type="DetectionData", root="data/detection", percent=5, fold=1, image_size=800)
batches = dict(
    _delete_=True,
    type="DetectionBatches",
    labeled=8,
    unlabeled=8,
    micro_batches=2,
    views=dict(long_side=800, short_side=(800, 800), min_visible=0.3),
    labeled_view=dict(
        colour=("identity", "autocontrast", "saturation", "contrast", "brightness", "sharpness"), warps=("zoom",)
    ),
    weak_view=dict(),
    strong_view=dict(colour=True, warps=("zoom",), erase=True),
)
model = dict(
    detector=dict(
        bbox_head=dict(
            feat_channels=256,
            stacked_convs=4,
            tower_std=0.01,
            norm_groups=32,
            strides=(8, 16, 32, 64, 128),
            anchor_scale=4.0,
            padding="border",
        ),
        train_cfg=dict(assigner=dict(_delete_=True, type="ASAAssigner")),
        test_cfg=dict(nms=dict(iou_threshold=0.5)),
    ),
    pseudo_filter=dict(type="CountThreshold"),
    close_up=dict(zoom=1.75, below=32),
    unlabeled=dict(weight=1.0, start_step=3000, teacher_start_step=2800),
    ignore_above=0.5,
    mixup=True,
    mosaic_weight=0.5,
    ema_decay=0.999,
)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=2e-4, weight_decay=0.05, fused=False),
    lr_factors=dict(backbone=0.3),
    decay_norms_and_biases=False,
    max_grad_norm=10,
)
lr_schedule = dict(_delete_=True, warmup_steps=500, cosine_floor=0.1)
train_cfg = dict(max_iters=12_000, val_interval=1000, checkpoint_interval=1000)
evaluator = dict(_delete_=True, type="DetectionEvaluator")
