# DN4 as released in 2019. Not run at full scale.
_base_ = "_base_/fewshot.py"

batches = dict(queries=10)
model = dict(method=dict(type="DN4", neighbours=3))
optim_wrapper = dict(optimizer=dict(lr=5e-3))
lr_schedule = dict(milestone_steps=[100_000, 200_000], gamma=0.05)
