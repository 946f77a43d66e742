# Mean Teacher with ASA and alignment across positions. Not run at full scale.
_base_ = "_base_/consistent_teacher.py"

model = dict(
    detector=dict(bbox_head=dict(alignment="2d")),
    pseudo_filter=dict(type="FixedThreshold", threshold=0.5),
)
