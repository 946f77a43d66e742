# Consistent-Teacher as released for COCO: RetinaNet with ResNet-50, on 8 × (1 labelled + 4 unlabelled) images.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.detection"])
seed = 0

data = dict(
    type="DetectionData",
    root="data/coco",
    train=dict(labels="annotations/instances_train2017.json", images="train2017"),
    val=dict(labels="annotations/instances_val2017.json", images="val2017"),
    percent=10,
    fold=1,
    image_size=1333,
    short_side=800,
    keep_empty=False,
    min_side=32,
    drop_val_copies=False,  # the benchmark's splits stay as published
)

batches = dict(
    type="DetectionBatches",
    labeled=8,
    unlabeled=32,
    micro_batches=8,
    shared_size="step",  # for speed; the released code draws a size for each image
    views=dict(long_side=1333, short_side=(400, 1200)),
    labeled_view=dict(colour=True),
    weak_view=dict(),
    strong_view=dict(colour=True, warps=("shift_x", "shift_y", "rotate", "shear"), erase=True),
)

model = dict(
    type="ConsistentTeacher",
    detector=dict(
        type="SingleStageDetector",
        backbone=dict(type="TimmBackbone", name="resnet50.tv_in1k", frozen_stages=1, norm_eval=True),
        neck=dict(type="FPN", out_channels=256, add_extra_convs="on_output", num_outs=5),
        bbox_head=dict(type="FAM3DHead"),
        train_cfg=dict(assigner=dict(type="ASAAssigner", topk=13, iou_weight=2.0)),
        test_cfg=dict(nms_pre=1000, score_thr=0.05, nms=dict(type="nms", iou_threshold=0.6), max_per_img=100),
    ),
    pseudo_filter=dict(type="GMMThreshold"),
    unlabeled=dict(weight=2.0, start_step=10_000),
    ema_decay=0.9995,
)
custom_hooks = [dict(type="EMATeacherHook")]  # the model adds it if this list does not

optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.01, momentum=0.9, weight_decay=1e-4), max_grad_norm=20)
lr_schedule = dict(warmup_steps=500, warmup_start=0.001)
train_cfg = dict(max_iters=180_000, val_interval=4000, checkpoint_interval=4000)
evaluator = dict(type="DetectionEvaluator", score_student=True)
