# What `fit classification` trains on a CPU. A head learns DINOv2's frozen features, which are computed once, and then
# the two teach a MobileNet. --data-root is class folders, or a set in Kaggle's layout.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.classification"])

data = dict(type="ClassificationData", root="data/classes", image_size=168)  # 12 × 12 patches
batches = dict(type="PseudoLabelBatches", batch_size=128, unlabeled=0)
model = dict(
    type="DistillingClassifier",
    backbone=dict(type="TimmBackbone", name="vit_small_patch14_dinov2.lvd142m"),
    fast=dict(
        # What is frozen has few parameters, and would take half of a step on a CPU.
        backbone=dict(
            type="TimmBackbone", name="mobilenetv4_conv_small.e2400_r224_in1k", frozen_stages=1, frozen_depthwise=True
        ),
        head=dict(batch_norm=True),
    ),
)
evaluator = dict(type="ClassificationEvaluator", main_score="macro_f1")

optim_wrapper = dict(optimizer=dict(type="SGD", lr=3e-3, momentum=0.9, weight_decay=0.2))
lr_schedule = dict(warmup_share=0.07, cosine_floor=0.01)
stages = dict(
    head=dict(steps=300),
    fast=dict(
        steps=1000,
        model=dict(student="fast"),
        batches=dict(type="TeacherBatches", batch_size=32, augment=dict(flip=0.5, crop_area=[0.8, 1.0])),
        optim_wrapper=dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05)),
        evaluate=False,  # a validation scores the large model, which no longer changes
    ),
)
train_cfg = dict(val_interval=1000, checkpoint_interval=300, log_interval=25)
