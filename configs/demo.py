# What `mmconsistent demo` trains: a very small network, from a random start, on the scenes that it draws.
_base_ = "consistent_teacher_tiny.py"

data = dict(root="work_dirs/demo/demo_scenes", percent=1, image_size=96)
batches = dict(
    labeled=4,
    unlabeled=4,
    views=dict(
        long_side=96,
        short_side=(96, 96),
        flip=0.0,  # a mirrored digit is no digit
        zoom=(0.75, 1.3),
        min_visible=0.6,
    ),
    strong_view=dict(colour=("identity", "autocontrast", "saturation", "contrast", "brightness", "sharpness")),
)
model = dict(
    detector=dict(
        backbone=dict(
            name="resnet10t",
            weights=None,
            strides=(8, 16),
            frozen_stages=-1,
            timm_args=dict(channels=(16, 32, 48, 48), stem_width=8),
        ),
        neck=dict(out_channels=32, num_outs=2, add_extra_convs=False),
        bbox_head=dict(feat_channels=32, stacked_convs=2, tower_std=0.01, strides=(8, 16), anchor_scale=3.0),
        test_cfg=dict(nms=dict(iou_threshold=0.6)),
    ),
    pseudo_filter=dict(type="GMMThreshold"),
    close_up=None,  # the digits are large enough
    mixup=False,
    mosaic_weight=0.0,
    unlabeled=dict(start_step=500, teacher_start_step=450),
    ema_decay=0.99,
)
optim_wrapper = dict(optimizer=dict(lr=4e-3), lr_factors=dict(backbone=1.0))
lr_schedule = dict(warmup_steps=50)
train_cfg = dict(max_iters=1600, log_interval=100, val_interval=200, checkpoint_interval=200)
