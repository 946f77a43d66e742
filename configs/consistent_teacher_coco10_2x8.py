# The cheaper recipe: one unlabelled image for each labelled one. Add --amp for half precision. Not run at full scale.
_base_ = "_base_/consistent_teacher.py"

batches = dict(unlabeled=8)
model = dict(unlabeled=dict(weight=1.0), ema_decay=0.9998)
optim_wrapper = dict(optimizer=dict(lr=0.005))
