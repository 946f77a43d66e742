# A linear classifier on frozen features: the quickest baseline, and a way to score a --backbone.
_base_ = "_base_/cassava_tiny.py"

stages = dict(classifier=_base_._classifier)
