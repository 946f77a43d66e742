# The same detector, fold, steps and EMA without the unlabelled images. Not run at full scale.
_base_ = "_base_/consistent_teacher.py"

batches = dict(unlabeled=0)
model = dict(unlabeled=dict(weight=0.0))
