# What `fit detection` trains. A DINOv2 detector learns the labels, then the unlabelled images from its own moving
# average, and then teaches a small detector. --data-root is a data set in any format.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.detection"])
seed = 0

data = dict(type="DetectionData", root="data/detection", percent=5, fold=1, image_size=384)

_colours = ("identity", "autocontrast", "saturation", "contrast", "brightness", "sharpness")
batches = dict(
    type="DetectionBatches",
    labeled=4,
    unlabeled=4,
    views=dict(long_side=384, short_side=(384, 384), min_visible=0.3),
    labeled_view=dict(colour=_colours, warps=("zoom",)),
    weak_view=dict(flip=0.0),
    strong_view=dict(colour=_colours, warps=("zoom",)),
)

_head = dict(
    type="FAM3DHead",
    feat_channels=48,
    stacked_convs=1,
    tower_std=0.05,
    norm_groups=8,
    strides=(8, 16, 32),
    anchor_scale=5.0,
    padding="border",
)
_test_cfg = dict(nms_pre=300, score_thr=0.02, nms=dict(type="nms", iou_threshold=0.6), max_per_img=100)
model = dict(
    type="ConsistentTeacher",
    detector=dict(
        type="SingleStageDetector",
        backbone=dict(type="TimmBackbone", name="mobilenetv3_large_100.ra_in1k", frozen_stages=4),
        neck=dict(type="FPN", out_channels=48, num_outs=3),
        bbox_head=dict(_head),
        test_cfg=dict(_test_cfg),
    ),
    other_detectors=dict(
        vit=dict(
            type="RefinedDetector",
            bbox_head=dict(_head),
            refiner=dict(
                type="BoxRefiner", backbone=dict(type="TimmBackbone", name="resnet18.a1_in1k", norm_eval=True)
            ),
            test_cfg=dict(_test_cfg),
        )
    ),
    # A threshold that matched the labelled images' counts would invent objects in a pool that is mostly empty.
    pseudo_filter=dict(type="FixedThreshold", threshold=0.45),
    unlabeled=dict(weight=1.0),
    ignore_above=0.5,
    ema_decay=0.99,
)
custom_hooks = [dict(type="EMATeacherHook")]  # the model adds it if this list does not

optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=3e-3, weight_decay=0.05, fused=True),
    lr_factors=dict(backbone=0.15),  # where it is not frozen
    decay_norms_and_biases=False,
    max_grad_norm=10,
)
lr_schedule = dict(warmup_steps=50, cosine_floor=0.1)
evaluator = dict(type="DetectionEvaluator", probe_images=100)
