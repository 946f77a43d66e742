# distill_iid for a CPU: narrow networks, small images and a few hundred steps.
_base_ = "distill_iid.py"

data = dict(root="data/classes", image_size=16)
batches = dict(batch_size=64)
model = dict(
    image_size=16,
    backbone=dict(timm_args=dict(width=32)),
    guide_backbone=dict(name="convnet3", timm_args=dict(width=32)),
    guides=1,
)
train_cfg = dict(log_interval=20)
stages = dict(
    guides=dict(epochs=8, optim_wrapper=dict(optimizer=dict(lr=0.05))),
    distil=dict(epochs=300),
    pupils=dict(epochs=150, lr_schedule=dict(milestone_shares=[0.667])),
)
