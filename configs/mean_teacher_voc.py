# The paper's baseline on VOC. Not run at full scale.
_base_ = "consistent_teacher_voc.py"

model = dict(
    detector=dict(backbone=dict(frozen_norm_affine=False), bbox_head=dict(type="IoUAnchorHead"), train_cfg=None),
    pseudo_filter=dict(type="FixedThreshold", threshold=0.5),
    unlabeled=dict(start_step=0),
)
optim_wrapper = dict(type="AmpOptimWrapper", dtype="float16", loss_scale=512)
evaluator = dict(score_student=False)
