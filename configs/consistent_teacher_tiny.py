# Consistent-Teacher for CPUs and small data sets. --data-root is a COCO, Pascal VOC or YOLO data set.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.detection"])
seed = 0

data = dict(type="DetectionData", root="data/detection", percent=5, fold=1, image_size=256)

batches = dict(
    type="DetectionBatches",
    labeled=4,
    unlabeled=4,
    views=dict(long_side=256, short_side=(256, 256), min_visible=0.3),
    labeled_view=dict(
        colour=("identity", "autocontrast", "saturation", "contrast", "brightness", "sharpness"), warps=("zoom",)
    ),
    weak_view=dict(),
    strong_view=dict(colour=True, warps=("zoom",), erase=True),
)

model = dict(
    type="ConsistentTeacher",
    detector=dict(
        type="SingleStageDetector",
        backbone=dict(type="TimmBackbone", name="mobilenetv3_large_100.ra_in1k", frozen_stages=4),
        neck=dict(type="FPN", out_channels=48, add_extra_convs="on_output", num_outs=4),
        bbox_head=dict(
            type="FAM3DHead",
            feat_channels=48,
            stacked_convs=1,
            tower_std=0.05,
            norm_groups=8,
            strides=(8, 16, 32, 64),
            anchor_scale=4.0,
            padding="border",
        ),
        train_cfg=dict(assigner=dict(type="ASAAssigner")),
        test_cfg=dict(nms_pre=300, score_thr=0.05, nms=dict(type="nms", iou_threshold=0.5), max_per_img=100),
    ),
    pseudo_filter=dict(type="CountThreshold"),
    close_up=dict(zoom=1.75, below=32),
    unlabeled=dict(weight=1.0, start_step=800, teacher_start_step=800),
    ignore_above=0.5,
    mixup=True,
    mosaic_weight=0.5,
    ema_decay=0.995,
)
custom_hooks = [dict(type="EMATeacherHook")]  # the model adds it if this list does not

optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=4e-3, weight_decay=0.05, fused=True),
    lr_factors=dict(backbone=0.15),  # where it is not frozen
    decay_norms_and_biases=False,
    max_grad_norm=10,
)
lr_schedule = dict(warmup_steps=100, cosine_floor=0.1)
train_cfg = dict(max_iters=2000, val_interval=400, checkpoint_interval=400)
evaluator = dict(type="DetectionEvaluator")
