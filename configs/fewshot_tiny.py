# DN4 for a CPU: a few hundred small episodes at 32 pixels. docs/few-shot.md swaps the method in it.
_base_ = "_base_/fewshot.py"

data = dict(image_size=32)
batches = dict(queries=5, augment=dict(flip=0.5, crop_area=[0.7, 1.0]))
model = dict(image_size=32, method=dict(type="DN4"))
evaluator = dict(queries=5, episodes=300, val_episodes=40, attacked_episodes=40)
lr_schedule = dict(cosine_floor=0.05)
train_cfg = dict(max_iters=200, log_interval=20)
