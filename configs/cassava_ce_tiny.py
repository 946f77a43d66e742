# Cross-entropy on a CPU.
_base_ = "_base_/cassava_tiny.py"

stages = dict(finetune=dict(epochs=2, evaluate=False), classifier=_base_._classifier)
