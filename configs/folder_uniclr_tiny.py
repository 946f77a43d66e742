# folder_uniclr for a CPU, on the tiny detector's backbone: a short, gentle adaptation of the ImageNet weights.
_base_ = "folder_uniclr.py"

data = dict(image_size=96)
batches = dict(batch_size=32, micro_batches=1, augment=dict(crop_area=[0.2, 1.0]))
model = dict(
    backbone=dict(name="mobilenetv3_large_100.ra_in1k"),
    projector=dict(hidden=512, width=128),
    temperature=0.2,
)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-3, weight_decay=1e-4),
    lr_factors={"backbone": 0.1},
)
stages = dict(uniclr=dict(epochs=3))
