# boxes_supcon for a CPU, on the backbone of the tiny detectors and with the size and fold of consistent_teacher_tiny.
_base_ = "boxes_supcon.py"

data = dict(image_size=256, short_side=None, percent=5)
batches = dict(batch_size=16, micro_batches=1, window=128, zoom=[0.7, 1.4])
model = dict(backbone=dict(name="mobilenetv3_large_100.ra_in1k"), channels=48, projector=dict(hidden=256))
evaluator = dict(window=128)
optim_wrapper = dict(optimizer=dict(lr=2e-3, fused=True), lr_factors=dict(backbone=0.2))
