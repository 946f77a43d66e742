# Discovery for a CPU and a user's photos. A neighbour graph of DINOv2's frozen features gives groups of any sizes, and
# IIC's heads learn them.
_base_ = "discovery_iic.py"

data = dict(root="data/known", image_size=168, new_classes=3)  # 12 × 12 patches
batches = dict(_delete_=True, type="GraphBatches", batch_size=128)
model = dict(
    backbone=dict(name="vit_small_patch14_dinov2.lvd142m", weights="pretrained"),
    heads=1,
    overclustering=3,
    hidden=256,
    projected=64,
)
optim_wrapper = dict(optimizer=dict(lr=0.1))
train_cfg = dict(max_iters=300, log_interval=20)
stages = dict(known=dict(epochs=0), discover=dict(model=dict(encoder="frozen")))
