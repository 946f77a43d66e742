# The last row of the paper's ablation, on the tiny network: the published method, with none of our additions.
_base_ = "consistent_teacher_tiny.py"

model = dict(pseudo_filter=dict(type="GMMThreshold"), close_up=None, ignore_above=None, mixup=False, mosaic_weight=0.0)
