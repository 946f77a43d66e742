import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from mmconsistent.detection import DetectionBatches, DetectionData
from mmconsistent.detection.data.step_sizes import STRATA, short_side_at, size_shares
from mmconsistent.detection.data.views import ViewRecipe
from mmconsistent.detection.detectors.kinds import build_detector
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.config import read_config
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from tests.detection.test_batches import images_of, same
from tests.helpers import quick_recipe

BRANCHES = ("sup", "unsup_teacher", "unsup_student")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Forty images of all shapes."""
    root, rng = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    images, boxes = [], []
    for number, (width, height) in enumerate(rng.integers(20, 50, (40, 2)).tolist()):
        Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)).save(root / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": width, "height": height})
        boxes.append({"id": number, "image_id": number, "category_id": 1, "bbox": [2, 2, 10, 10]})
    for name, part in (("train", slice(2, None)), ("val", slice(2))):
        labels = {"images": images[part], "annotations": boxes[part], "categories": [{"id": 1, "name": "thing"}]}
        (root / f"{name}.json").write_text(json.dumps(labels))
    return DetectionData(root, 64, percent=50, drop_val_copies=False)


def batches_of(data, unlabeled=4, **settings):
    views = {"views": {"long_side": 220, "short_side": (60, 200)}, "labeled_view": {}, "weak_view": {}}
    settings = {"shared_size": "step", "strong_view": {}, "micro_batches": 2} | settings
    return DetectionBatches(data, 0, 4, unlabeled, **views, **settings)


def test_all_ranks_get_one_of_a_few_shapes(shapes):
    source, seen = batches_of(shapes, padded_shapes=7), {branch: set() for branch in BRANCHES}
    detector = build_detector(read_config("demo").model.detector, ["thing"])
    for step in range(1000, 1024):
        parts = [source.load(step, part, 2) for part in range(2)]
        for branch in BRANCHES:
            own = {detector.prepare(part[branch])[0].shape for part in parts}
            assert len(own) == 1 or branch != "unsup_student"
            seen[branch] |= own
    assert (len(seen["sup"]), len(seen["unsup_teacher"] | seen["unsup_student"])) == (2, 5)


def test_the_global_batch_is_the_same_on_any_number_of_ranks(shapes):
    two, four = ([batches_of(shapes).load(7, part, parts) for part in range(parts)] for parts in (2, 4))
    assert same(images_of(two), images_of(four))
    assert len({view.canvas for part in two + four for view in part["unsup_student"]}) == 1


def test_the_labelled_views_do_not_depend_on_the_unlabelled_images(shapes):
    both, alone = batches_of(shapes, padded_shapes=7), batches_of(shapes, unlabeled=0, padded_shapes=7)
    assert all(both.sizes_of(step, 0, 2)[0] == alone.sizes_of(step, 0, 2)[0] for step in range(50))


def test_every_side_is_equally_likely_in_each_kind_of_view():
    view = ViewRecipe(100, (10, 21))
    for shares in np.transpose([size_shares(0, step, 1, 4) for step in range(3600)]):
        counts = Counter(short_side_at(view, share) for share in shares)
        assert sorted(counts) == list(range(10, 22))
        assert list(counts.values()) == pytest.approx([300] * 12, rel=0.2)


def test_a_step_spans_the_labelled_and_weak_sizes_in_opposite_order_and_a_round_the_strong_ones():
    labeled, weak, strong = np.transpose([[size_shares(0, step, own, 4) for own in range(4)] for step in range(STRATA)])
    assert (np.arange(4) == np.sort((4 * labeled).astype(int), 0).T).all()
    assert ((4 * labeled).astype(int) + (4 * weak).astype(int) == 3).all()
    assert (strong == strong[0]).all()
    assert sorted((STRATA * strong[0]).astype(int)) == list(range(STRATA))


def test_views_whose_size_is_not_known_beforehand_get_no_canvas(shapes):
    labeled, weak, strong = batches_of(shapes, strong_view={"quarter_turn": 0.5}).sizes_of(0, 0, 2)
    assert min(labeled.canvas) > 0
    assert weak.canvas == strong.canvas == (0, 0)


@pytest.mark.parametrize("setting", [{"shared_size": "steps"}, {"padded_shapes": 1}])
def test_a_bad_value_is_refused(shapes, setting):
    with pytest.raises(UserError, match=rf"batches\.{next(iter(setting))} is"):
        batches_of(shapes, **setting)


def test_a_run_that_began_with_other_sizes_keeps_them(scenes, detection_run, tmp_path):
    recipe = quick_recipe(scenes, tmp_path, {"batches.shared_size": "step"})
    recipe.update(resume=True, load_from=str(detection_run / "step_3.pth"))
    runner = StepRunner(recipe)
    runner.folder.release()
    assert load_checkpoint(detection_run).meta.config["batches"].get("shared_size") is None
    assert runner.train_loop.stage.source.shared_size is runner.settings["batches"]["shared_size"] is False
