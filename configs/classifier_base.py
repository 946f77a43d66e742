# What `fit classification` trains on a GPU: a larger DINOv2, larger images, and a larger MobileNet for longer.
_base_ = "classifier_tiny.py"

data = dict(image_size=336)
model = dict(
    backbone=dict(name="vit_base_patch14_dinov2.lvd142m"),
    fast=dict(backbone=dict(name="mobilenetv3_large_100.ra_in1k", frozen_stages=-1, frozen_depthwise=False)),
)
optim_wrapper = dict(optimizer=dict(lr=1.5e-3, weight_decay=0.4))  # the same regression on twice the features
stages = dict(fast=dict(steps=5000, batches=dict(batch_size=64), optim_wrapper=dict(type="AmpOptimWrapper")))
train_cfg = dict(checkpoint_interval=1000)
