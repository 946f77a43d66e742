# The small-object recipe with the same fold, steps and EMA, without the unlabelled images.
_base_ = "small_objects_tiny.py"

batches = dict(unlabeled=0)
model = dict(unlabeled=dict(weight=0.0))
