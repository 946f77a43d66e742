# CovaMNet. Not run at full scale.
_base_ = "_base_/fewshot.py"

model = dict(method=dict(type="CovaMNet"))
lr_schedule = dict(milestone_steps=[100_000, 200_000, 300_000], gamma=0.05)
train_cfg = dict(max_iters=400_000)
