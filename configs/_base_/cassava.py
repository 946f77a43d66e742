# What the cassava recipes share. It also fits any other set in Kaggle's layout or in class folders.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.classification"])

data = dict(type="ClassificationData", root="data/cassava", image_size=512, folds=5, fold=0)
batches = dict(
    type="ImageBatches",
    batch_size=128,
    micro_batches=16,
    sampling="balanced",
    # Field augmentation. The crop is 480 of 512 pixels.
    augment=dict(rotation=15, flip=0.5, crop_area=[0.879, 0.879], brightness=0.15, contrast=0.2, saturation=0.3),
)
model = dict(type="Classifier", backbone=dict(type="TimmBackbone", name="efficientnet_b3.ra2_in1k"), restore_prior=True)
evaluator = dict(type="ClassificationEvaluator", main_score="accuracy")

optim_wrapper = dict(type="AmpOptimWrapper", optimizer=dict(type="Adam", lr=3e-4))
train_cfg = dict(val_interval=250, checkpoint_interval=250, log_interval=25)
