# cassava_supcon on the detector's ResNet-50, to export as its backbone. Not run at full scale.
_base_ = "cassava_supcon.py"

model = dict(backbone=dict(name="resnet50.tv_in1k"))
