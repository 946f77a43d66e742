"""Whether narrowed stock detectors learn eight generated images by heart.

python benchmarks/overfit_stock.py OUT_DIR
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import mmconsistent
from mmconsistent.engine.runner import StepRunner
from mmconsistent.workflows.scenes import write_scenes
from tests.detection.stock import small_recipe

STEPS = {"Faster R-CNN": 300, "DINO": 300}
RATES = {"Faster R-CNN": 2e-3, "DINO": 5e-4}


def main(out: Path, names: list[str]) -> None:
    write_scenes(out / "scenes", train=8, val=1)
    for name in names or STEPS:
        settings = {
            "data.percent": 100,
            "batches.unlabeled": 0,
            "batches.labeled_view": {"_delete_": True},
            "model.unlabeled.weight": 0.0,
            "model.ema_decay": 0.9,
            "optim_wrapper": {"_delete_": True, "optimizer": {"type": "AdamW", "lr": RATES[name]}, "max_grad_norm": 1},
            "lr_schedule.warmup_steps": 20,
            "train_cfg.max_iters": STEPS[name],
            "train_cfg.val_interval": STEPS[name],
            "train_cfg.checkpoint_interval": STEPS[name],
            "train_cfg.log_interval": 100,
        }
        recipe = small_recipe(name, out / "scenes", out / name, settings)
        if "rpn_head" in recipe.model.detector:
            recipe.model.detector.rpn_head.anchor_generator.scales = [4]  # the digits are small
        StepRunner(recipe).train()
        labels, images = out / "scenes/annotations/instances_train.json", out / "scenes/train"
        scores = mmconsistent.test(out / name, labels, images=images)
        print(f"{name}: AP50 {scores['AP50']} and mAP {scores['mAP']} on its training images")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
