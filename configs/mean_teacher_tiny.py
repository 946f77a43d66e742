# The paper's baseline on the tiny network: nine anchors a cell, a fixed threshold, and none of our additions.
_base_ = "small_objects_tiny.py"

model = dict(
    pseudo_filter=dict(type="FixedThreshold"), close_up=None, ignore_above=None, mixup=False, mosaic_weight=0.0
)
