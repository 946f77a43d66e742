# DN4 for a CPU, on the folders that benchmarks/openworld/write_omniglot.py writes. docs/few-shot.md swaps the method.
_base_ = "_base_/fewshot.py"

data = dict(root="data/omniglot", image_size=28)
# Nothing is mirrored, since that makes another character.
batches = dict(
    ways=10, shots=1, queries=3, augment=dict(source_scale=2, crop_area=[0.7, 1.0], crop_aspect=1.2, rotation=12)
)
model = dict(image_size=28, method=dict(type="DN4"))
evaluator = dict(queries=5, episodes=300, val_episodes=100, attacked_episodes=40)
optim_wrapper = dict(optimizer=dict(lr=3e-3, betas=(0.9, 0.999)))
lr_schedule = dict(cosine_floor=0.0)
train_cfg = dict(max_iters=1000)
