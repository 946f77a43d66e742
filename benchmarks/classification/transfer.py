"""Full, partial and linear transfer with the recipe cassava_vit_tiny, for a ViT and for a ResNet, at equal steps."""

import argparse
from pathlib import Path

from benchmarks.classification.short_runs import short_run

# The rate, and the blocks of the partial mode.
BACKBONES = {"vit_tiny_patch16_224.augreg_in21k_ft_in1k": (2e-4, 10), "resnet18.a1_in1k": (1e-3, 3)}
LINEAR_RATE = 1e-2
STAGE, RATE = "stages.finetune.model", "optim_wrapper.optimizer.lr"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    args = parser.parse_args()

    print("backbone | mode | validation | test")
    for backbone, (rate, blocks) in BACKBONES.items():
        modes = {
            "linear": {f"{STAGE}.encoder": "frozen", "model.head": None, RATE: LINEAR_RATE},
            "partial": {f"{STAGE}.blocks": blocks, RATE: rate},
            "full": {f"{STAGE}.encoder": "full", RATE: rate},
        }
        for mode, options in modes.items():
            scores = short_run("cassava_vit_tiny", args.data, options | {"model.backbone.name": backbone})
            print(f"{backbone} | {mode} | {scores.val:.1f} | {scores.test:.1f}", flush=True)


if __name__ == "__main__":
    main()
