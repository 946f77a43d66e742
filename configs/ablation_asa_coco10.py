# Mean Teacher with ASA, on one anchor a cell. Not run at full scale.
_base_ = "_base_/consistent_teacher.py"

model = dict(
    detector=dict(bbox_head=dict(alignment="none")),
    pseudo_filter=dict(type="FixedThreshold", threshold=0.5),
)
