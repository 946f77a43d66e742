# The paper's baseline on the tiny network. Its smallest anchors are 16 pixels wide, to suit the image size.
_base_ = "ablation_gmm_tiny.py"

model = dict(
    detector=dict(
        bbox_head=dict(
            _delete_=True,
            type="IoUAnchorHead",
            feat_channels=48,
            stacked_convs=1,
            tower_std=0.05,
            norm_groups=8,
            strides=(8, 16, 32, 64),
            anchor_scale=2.0,
        ),
        train_cfg=None,
    ),
    pseudo_filter=dict(type="FixedThreshold"),
)
