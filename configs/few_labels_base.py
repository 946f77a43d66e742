# For a GPU: larger images, a larger DINOv2, wider heads, and backbones that train. Not run at full scale.
_base_ = "_base_/few_labels.py"

data = dict(image_size=768)
batches = dict(labeled=8, unlabeled=8, micro_batches=2, views=dict(long_side=768, short_side=(768, 768)))
_wide = dict(feat_channels=128, stacked_convs=2, norm_groups=16, tower_std=0.01)
model = dict(
    detector=dict(backbone=dict(frozen_stages=1, norm_eval=True), neck=dict(out_channels=128), bbox_head=dict(_wide)),
    other_detectors=dict(
        vit=dict(
            backbone=dict(type="TimmBackbone", name="vit_base_patch14_dinov2.lvd142m"),
            neck=dict(type="ViTPyramid", out_channels=128, width=256, blocks=3),
            bbox_head=dict(_wide),
            refiner=dict(crop_size=64),
        )
    ),
    ema_decay=0.998,
)

optim_wrapper = dict(type="AmpOptimWrapper", optimizer=dict(lr=1e-3, fused=False))
_gently = dict(optimizer=dict(lr=5e-4), lr_factors=dict(backbone=0.1), layer_decay=0.8)
stages = dict(
    vit=dict(
        steps=1500,
        model=dict(student="vit", unlabeled=dict(weight=0.0)),
        batches=dict(unlabeled=0),
        optim_wrapper=dict(_gently),
    ),
    vit_again=dict(steps=1500, model=dict(student="vit"), optim_wrapper=dict(_gently)),
    main=dict(steps=3000, model=dict(teacher=dict(type="FrozenTeacher", student="vit"))),
)
lr_schedule = dict(warmup_steps=200)
train_cfg = dict(val_interval=500, checkpoint_interval=500)
