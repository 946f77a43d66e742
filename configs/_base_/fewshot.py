# What the few-shot recipes share: Conv-64F on 5-way 5-shot episodes of 84-pixel images.
runner_type = "StepRunner"
custom_imports = dict(imports=["mmconsistent.openworld"])

data = dict(type="FewShotData", root="data/mini-imagenet", image_size=84)
batches = dict(type="EpisodeBatches", ways=5, shots=5, queries=15)
model = dict(type="FewShotLearner", image_size=84, backbone=dict(type="TimmBackbone", name="conv64f", weights=None))
evaluator = dict(type="EpisodeEvaluator")

optim_wrapper = dict(optimizer=dict(type="Adam", lr=1e-3, betas=(0.5, 0.9)))
train_cfg = dict(max_iters=300_000, val_interval=10_000, checkpoint_interval=10_000, log_interval=100)
