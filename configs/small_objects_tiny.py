# The tiny recipe with Mean Teacher's head, in place of ASA and FAM-3D. It is better on objects under about 20 pixels
# at the training size, and worse on larger ones.
_base_ = "consistent_teacher_tiny.py"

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
            anchor_scale=2.0,  # the smallest anchors are 16 pixels wide
        ),
        train_cfg=None,
    )
)
