# All of train2017's labels, with unlabeled2017 as the unlabelled images. Not run at full scale.
_base_ = "_base_/consistent_teacher.py"

data = dict(percent=100, unlabeled=dict(labels="annotations/image_info_unlabeled2017.json", images="unlabeled2017"))
model = dict(
    detector=dict(backbone=dict(frozen_norm_affine=True), train_cfg=dict(assigner=dict(iou_weight=3.0))),
    ema_decay=0.9998,
)
lr_schedule = dict(milestone_steps=(480_000, 640_000))
train_cfg = dict(max_iters=720_000)
evaluator = dict(score_student=False)
