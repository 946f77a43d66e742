# IIC for a CPU, from a random start, on scikit-learn's digits: 0 to 4 are known, and 5 to 9 new.
_base_ = "discovery_iic.py"

data = dict(root="data/digits", image_size=16)
batches = dict(
    batch_size=64,
    small_views=0,
    augment=dict(_delete_=True, crop_area=[0.7, 1.0], crop_aspect=1.15, rotation=12, brightness=0.2, contrast=0.2),
)
model = dict(backbone=dict(name="conv64f"), overclustering=3, hidden=256, projected=64)
optim_wrapper = dict(optimizer=dict(lr=0.1))
train_cfg = dict(log_interval=20)
stages = dict(known=dict(epochs=8, batches=dict(batch_size=64)), discover=dict(epochs=16))
