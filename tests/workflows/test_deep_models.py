"""A set's range of deep values follows its model everywhere."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import mmconsistent
from mmconsistent.data import images as images_module
from mmconsistent.data.images import find_images
from mmconsistent.engine.checkpoint import load_checkpoint, save_checkpoint
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.training import evaluate
from tests.classification.leaves import small_recipe, write_folders
from tests.helpers import quick_recipe

TASKS = ["detection", "classification"]


def make_thermal(folder):
    for path in find_images(folder):
        Image.fromarray(7700 + np.array(Image.open(path).convert("L"), np.uint16)).save(path)
    return folder


def recipe_of(task, data, work_dir):
    if task == "detection":
        return quick_recipe(data, work_dir, {"train_cfg.max_iters": 3})
    return small_recipe("cassava_ce_tiny", data, work_dir, 2)


def ranges_used_by(action):
    """The ranges under which images are read. The search for copies, which reaches no network, is off."""
    used, to_8_bits = [], images_module.to_8_bits
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            images_module, "to_8_bits", lambda values, range_: used.append(range_) or to_8_bits(values, range_)
        )
        patch.setattr("mmconsistent.engine.runner.write_report", lambda *args, **kwargs: "left out")
        patch.setattr("mmconsistent.classification.evaluator.embedding_figure", lambda *args: None)
        action()
    return [values for number, values in enumerate(used) if values not in used[:number]]


@pytest.fixture(scope="module", params=TASKS)
def trained(request, scenes, tmp_path_factory):
    task, root = request.param, tmp_path_factory.mktemp("deep")
    data = shutil.copytree(scenes, root / "data") if task == "detection" else write_folders(root / "data", 6)
    recipe = recipe_of(task, make_thermal(data), root / "run")
    recipe.data.drop_val_copies = False
    runner = StepRunner(recipe.copy())
    return recipe, data, root / "run", ranges_used_by(runner.train)


def test_training_and_its_report_read_under_the_stored_range(trained):
    *_, run, used = trained
    assert used == [load_checkpoint(run).meta.pixel_range]
    assert 7680 < used[0][0] < 7800 < used[0][1] < 7970


def test_scoring_and_predicting_take_the_models_range_not_the_datas(trained, tmp_path):
    recipe, data, run, _ = trained
    checkpoint = load_checkpoint(run)
    checkpoint.meta.pixel_range = [7000.0, 8000.0]
    save_checkpoint(tmp_path / "best.pth", checkpoint)
    image = find_images(data)[0]
    assert ranges_used_by(lambda: evaluate(recipe.copy(), tmp_path)) == [[7000, 8000]]
    assert ranges_used_by(lambda: mmconsistent.predict(tmp_path, image, tmp_path / "p.csv", draw=True)) == [
        [7000, 8000]
    ]


def test_files_arrays_and_onnx_agree(trained, tmp_path):
    _, data, run, (pixel_range,) = trained
    model, image = mmconsistent.load(run), find_images(data)[0]
    model = mmconsistent.load(run, threshold=0.0) if hasattr(model.predictor, "detector") else model
    values, (expected,) = np.array(Image.open(image)), mmconsistent.predict(model, image)
    mmconsistent.export(run, "onnx", tmp_path / "a.onnx")
    about = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    stored = json.loads(about["pixel_range"])
    levels = np.interp(values, stored, np.linspace(0, 255, len(stored))).round().astype(np.uint8)
    assert stored == pixel_range and len(expected.scores)
    for array in (values, values.astype(np.float32), np.dstack([levels] * 3)):
        np.testing.assert_array_equal(model(array).scores, expected.scores)


def test_an_image_far_from_the_range_is_named(trained, tmp_path, capsys):
    Image.fromarray(np.full((40, 40), 30000, np.uint16)).save(tmp_path / "other.png")
    mmconsistent.predict(trained[2], tmp_path / "other.png")
    assert "other.png spans 30000 to 30000" in capsys.readouterr().err


def test_models_of_format_1_read_by_depth_also_when_resumed(trained, tmp_path):
    recipe, data, run, _ = trained
    old = shutil.copytree(run, tmp_path / "run")
    for path in old.glob("*.pth"):
        stored = torch.load(path, weights_only=True)
        del stored["meta"]["pixel_range"]
        torch.save(stored | {"format_version": 1}, path)
    assert ranges_used_by(lambda: mmconsistent.predict(old, find_images(data)[0])) == ["depth"]
    recipe = recipe.copy()
    recipe.merge_from_dict({"work_dir": str(old), "resume": "latest"})
    assert ranges_used_by(StepRunner(recipe).train) == ["depth"]


@pytest.mark.parametrize("trained", ["classification"], indirect=True)
def test_each_model_of_an_ensemble_reads_under_its_own_range(trained, tmp_path):
    _, data, run, _ = trained
    checkpoint, image = load_checkpoint(run), find_images(data)[0]
    checkpoint.meta.pixel_range = [7700.0, 7750.0]
    save_checkpoint(tmp_path / "best.pth", checkpoint)

    def first_score(*runs):
        (prediction,) = mmconsistent.predict(mmconsistent.load(*runs), image)
        return float(prediction.scores[prediction.names.index("blight")])

    assert ranges_used_by(lambda: first_score(run, tmp_path)) == [trained[3][0], [7700, 7750]]
    assert first_score(run, tmp_path) == pytest.approx((first_score(run) + first_score(tmp_path)) / 2, abs=1e-7)


def test_a_stated_range_is_checked_and_kept(scenes, tmp_path):
    assert StepRunner(quick_recipe(scenes, tmp_path, {"data.pixel_range": (5, 9)})).data.val.pixel_range == [5, 9]
    with pytest.raises(UserError, match="black and then white"):
        StepRunner(quick_recipe(scenes, tmp_path / "b", {"data.pixel_range": (9, 5)}))


def test_floats_need_a_model_with_a_range(detection_run):
    with pytest.raises(UserError, match="trained on deep images"):
        mmconsistent.load(detection_run)(np.zeros((40, 40, 3), np.float32))
