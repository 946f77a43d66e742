# IIC for a CPU and a user's photos: the heads learn on a frozen ImageNet backbone.
_base_ = "discovery_iic.py"

data = dict(root="data/known", image_size=96, new_classes=3)
batches = dict(batch_size=32, small_views=0, augment=dict(hue=0.0, solarise=[]))
model = dict(
    backbone=dict(name="mobilenetv4_conv_small.e2400_r224_in1k", weights="pretrained"),
    overclustering=3,
    hidden=256,
    projected=64,
)
optim_wrapper = dict(optimizer=dict(lr=0.1))
train_cfg = dict(max_iters=300, log_interval=20)
stages = dict(known=dict(epochs=0), discover=dict(model=dict(encoder="frozen")))
