# The paper's baseline: anchors assigned by IoU, no alignment, one fixed threshold. Not run at full scale.
_base_ = "_base_/consistent_teacher.py"

model = dict(
    detector=dict(bbox_head=dict(type="IoUAnchorHead"), train_cfg=None),
    pseudo_filter=dict(type="FixedThreshold", threshold=0.5),
    unlabeled=dict(start_step=0),
)
optim_wrapper = dict(type="AmpOptimWrapper", dtype="float16", loss_scale=512)
train_cfg = dict(val_interval=8000)
evaluator = dict(score_student=False)
