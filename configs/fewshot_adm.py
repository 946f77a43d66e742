# ADM: 500,000 episodes, two to a step. Not run at full scale.
_base_ = "_base_/fewshot.py"

batches = dict(episodes=2)
model = dict(method=dict(type="ADM"))
lr_schedule = dict(milestone_steps=[50_000, 100_000, 150_000, 200_000], gamma=0.5)
train_cfg = dict(max_iters=250_000, val_interval=5000)
