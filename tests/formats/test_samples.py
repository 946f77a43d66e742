"""What users stored with an earlier release must open, whole, in this one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from mmconsistent.backbones.layouts import FORMAT_VERSION as BACKBONE_VERSION
from mmconsistent.cli.main import main
from mmconsistent.data.formats import read_detection
from mmconsistent.detection.detectors.kinds import build_detector
from mmconsistent.detection.detectors.mmdetection import shipped_model
from mmconsistent.engine.checkpoint import FORMAT_VERSION, Checkpoint, Meta, load_checkpoint, save_checkpoint
from mmconsistent.engine.config import plain
from mmconsistent.reports.run_files import read_history, read_metrics
from tests.formats.make_sample import outputs

SAMPLES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_todays_versions_have_a_sample():
    assert f"checkpoint{FORMAT_VERSION}_backbone{BACKBONE_VERSION}.tar.xz" in [path.name for path in SAMPLES]


def test_checkpoints_and_backbone_files_compute_what_they_did(sample):
    expected = json.loads((sample / "expected.json").read_text())
    assert outputs() == {name: pytest.approx(values, abs=1e-3) for name, values in expected.items()}
    assert all(any(values) for values in expected.values())


def test_a_checkpoint_tells_its_version_and_is_written_in_todays(sample, request):
    version = int(request.node.callspec.params["sample"].name.split("_")[0].removeprefix("checkpoint"))
    stored = load_checkpoint("classifier/step_2.pth")
    assert (stored.meta.stored_version, stored.meta.facts, stored.meta.validation_due) == (version, {}, False)
    save_checkpoint(sample / "again.pth", stored)
    again = load_checkpoint("again.pth")
    assert vars(again.meta) == vars(stored.meta) | {"stored_version": FORMAT_VERSION}
    torch.testing.assert_close(
        (again.weights, again.updater["optimizer"]), (stored.weights, stored.updater["optimizer"])
    )


def test_splits_open(sample):
    assert [len(read_detection(sample / f"split/{name}.json").upright()) for name in ("labeled", "unlabeled")] == [4, 4]


@pytest.mark.parametrize("run", ["detector", "classifier"])
def test_run_folders_report_and_train_on(run, sample):
    assert main(["report", run]) == 0
    history = read_history(sample / run)
    longer = ["train_cfg.max_iters=3"] if run == "detector" else []  # stages would be shared out anew
    assert (
        main(["train", f"{run}/config.py", "--work-dir", run, "--resume", *(longer and ["--cfg-options", *longer])])
        == 0
    )
    assert read_history(sample / run)[: len(history)] == history
    assert read_metrics(sample / run)["steps"] == 2 + len(longer)


@pytest.mark.parametrize(("version", "red_channel"), [(1, 2), (2, 0)])
def test_a_stock_backbone_keeps_the_colour_order_that_it_was_trained_on(version, red_channel, tmp_path):
    settings = shipped_model("retinanet_r18_fpn_1x_coco")
    del settings["_delete_"]
    config = {"model": plain({"type": "ConsistentTeacher", "detector": settings})}
    stored = Checkpoint(Meta("detection", ("a",), config), {}).as_stored() | {"format_version": version}
    torch.save(stored, tmp_path / "stored.pth")
    detector = build_detector(load_checkpoint(tmp_path / "stored.pth").meta.config["model"]["detector"], ["a"])
    assert detector.input_format.normalise(torch.tensor([255.0, 0, 0]).view(3, 1, 1)).argmax() == red_channel
