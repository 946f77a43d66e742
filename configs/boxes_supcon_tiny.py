# boxes_supcon for a CPU, on the tiny detector's backbone.
_base_ = "boxes_supcon.py"

data = dict(image_size=64)
batches = dict(batch_size=32, micro_batches=1)
model = dict(backbone=dict(name="mobilenetv3_large_100.ra_in1k"))
stages = dict(contrast=dict(epochs=25))
