import numpy as np
import pytest
from PIL import Image


def write_colours(root, classes, count, seed=0):
    """Class folders of blotches, each class in a colour of its own."""
    rng = np.random.default_rng(seed)
    for label in classes:
        colour = np.random.default_rng(label).uniform(30, 225, 3)
        (root / f"c{label:02}").mkdir(parents=True)
        for index in range(count):
            blotches = (colour + rng.normal(0, 20, (6, 6, 1))).clip(0, 255).astype(np.uint8)
            Image.fromarray(blotches).resize((24, 24), Image.Resampling.NEAREST).save(
                root / f"c{label:02}/{seed}_{label}_{index}.png"
            )
    return root


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"), range(9), 12)


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Plotting takes longer than these runs do."""
    monkeypatch.setattr("mmconsistent.engine.runner.write_report", lambda *args: "left out")
