"""Cuts the boxes of a detection set out as class folders: every second one, below OUT/train and OUT/val."""

import argparse
from pathlib import Path

from PIL import Image

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.formats import read_detection


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    for split in ("train", "val"):
        crops = ClassificationSet.from_boxes(read_detection(args.data_root, split=split))
        for index in range(0, len(crops), 2):
            folder = args.out / split / crops.classes[crops.labels[index]]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(crops.read(index)).save(folder / f"{split}_{index}.png")


if __name__ == "__main__":
    main()
