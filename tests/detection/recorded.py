import json
from functools import cache
from pathlib import Path

import pytest
import torch


@cache
def recorded(name):
    return json.loads((Path(__file__).parent / "oracle" / f"{name}_cases.json").read_text())


def every_case(name, key="cases"):
    return pytest.mark.parametrize("case", recorded(name)[key], ids=lambda case: case["name"])


def floats(values, *shape):
    tensor = torch.tensor(values, dtype=torch.float32)
    return tensor.reshape(shape) if shape else tensor


def longs(values):
    return torch.tensor(values, dtype=torch.long)
