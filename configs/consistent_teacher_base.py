# For one GPU and a user's own data: the tiny recipe with a ResNet-50 that trains, the paper's towers and larger images.
# Not run at full scale.
_base_ = "consistent_teacher_tiny.py"

data = dict(image_size=800)
batches = dict(labeled=8, unlabeled=8, micro_batches=2, views=dict(long_side=800, short_side=(800, 800)))
model = dict(
    detector=dict(
        backbone=dict(name="resnet50.tv_in1k", frozen_stages=1, norm_eval=True),
        neck=dict(out_channels=256, num_outs=5),
        bbox_head=dict(
            feat_channels=256, stacked_convs=4, norm_groups=32, strides=(8, 16, 32, 64, 128), tower_std=0.01
        ),
        test_cfg=dict(nms_pre=1000),
    ),
    unlabeled=dict(start_step=3000, teacher_start_step=2800),
    ema_decay=0.999,
)
optim_wrapper = dict(optimizer=dict(lr=2e-4, fused=False), lr_factors=dict(backbone=0.3))
lr_schedule = dict(warmup_steps=500)
train_cfg = dict(max_iters=12_000, val_interval=1000, checkpoint_interval=1000)
