# boxes_supcon for long-tailed classes: KCL, then TSC. Not run at full scale.
_base_ = "boxes_supcon.py"

batches = dict(sampling="natural")
model = dict(method=dict(type="TSC", temperature=0.07, queue_size=16384, momentum=0.99))
stages = dict(contrast=dict(epochs=10), targeted=dict(epochs=10))
