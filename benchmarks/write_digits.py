"""Writes scikit-learn's 1,797 handwritten digits as class folders, into the folder that is its argument."""

import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

if __name__ == "__main__":
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = Path(sys.argv[1], str(label))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(folder / f"{number}.png")
