# MMDetection's DINO under the paper's data, views and schedule, with 10% of COCO's labels and DINO's own optimiser.
# Not run at full scale, and the threshold is not tuned.
_base_ = "_base_/consistent_teacher.py"

from mmconsistent.detection.detectors.mmdetection import shipped_model  # noqa: E402

model = dict(
    detector=shipped_model("dino-4scale_r50_8xb2-12e_coco"),
    pseudo_filter=dict(type="FixedThreshold", threshold=0.4),
)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=1e-4),
    lr_factors=dict(backbone=0.1),
    max_grad_norm=0.1,
)
