import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from mmconsistent.cli.main import main
from mmconsistent.detection.detectors.base import DetectorChoice
from mmconsistent.engine.config import config_text, plain_settings, read_config
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.reports.table import write_tables
from mmconsistent.workflows import rehearsal
from tests.helpers import ROOT, quick_arguments


def test_a_sweep_goes_on_where_it_stopped_and_refuses_other_settings(scenes, tmp_path, capsys, monkeypatch):
    folder = tmp_path / "it's $(a) table"

    def sweep(*options, settings=None):
        code = main(
            ["sweep", "demo", "--percents", "50", *options, *map(str, quick_arguments(scenes, folder, settings))]
        )
        printed = capsys.readouterr()
        return code, printed.out + printed.err

    monkeypatch.setattr(rehearsal, "TIMED_STEPS", 0)
    assert "1 of 1 runs are unfinished" in sweep("--folds", "1")[1]
    score = 100 * read_metrics(folder / "demo/percent50_fold1")["mAP"]
    assert f"| demo | {score:.1f} (missing folds: 2) |" in sweep("--folds", "1", "2", "--only", "table")[1]
    assert "Training" not in sweep("--folds", "1")[1]

    sweep("--folds", "1", "2", "--only", "slurm", "--import", "json")
    script = (folder / "sweep.sbatch").read_text()
    assert "--array=0-0" in script
    assert {str(folder / "demo/percent50_fold2"), "--import=json"} <= set(shlex.split(script.splitlines()[-2]))

    code, message = sweep("--folds", "1", "2", "--only", "table", settings={"model.unlabeled.weight": 3})
    assert code == 2
    assert "model.unlabeled.weight: 1.0 -> 3" in message


@pytest.fixture
def table(scenes, detection_run, tmp_path, capsys):
    """Asks for the table of a sweep whose one run is `detection_run`, on a copy of its data."""
    shutil.copytree(detection_run, tmp_path / "table/demo/percent50_fold1", ignore=shutil.ignore_patterns("*.pth"))
    shutil.copytree(scenes, tmp_path / "data")
    settings = {"train_cfg.keep_checkpoints": 4}

    def ask(*options, root="data"):
        arguments = ["--folds", 1, *options, *quick_arguments(tmp_path / root, tmp_path / "table", settings)]
        main(["sweep", "demo", "--percents", "50", "--only", "table", *map(str, arguments)])
        return "".join(capsys.readouterr())

    return ask


def move_a_box(root):
    file = root / "annotations/instances_val.json"
    labels = json.loads(file.read_text())
    labels["annotations"][0]["bbox"][0] += 1
    file.write_text(json.dumps(labels))


def darken_a_picture(root):
    Image.open(root / "val/val_0001.png").point(lambda value: value // 2).save(root / "val/val_0001.png")


@pytest.mark.parametrize("change", [move_a_box, darken_a_picture])
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_run_on_other_data_never_joins_the_table(change, is_finished, table, tmp_path):
    if not is_finished:
        (tmp_path / "table/demo/percent50_fold1/metrics.json").unlink()
    assert "| demo | " in table()  # the data has only moved
    change(tmp_path / "data")
    assert "was run on other images or labels" in table()
    assert "There is no" in table(root="nothing")


def test_a_run_of_format_1_joins_the_table_on_its_own_data_only(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(ROOT / "tests/formats/checkpoint1_backbone1.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    today = read_config("detector/config.py")
    today.model.ema_decay = today.custom_hooks[0].pop("decay")
    Path("mine.py").write_text(config_text(plain_settings(today)))
    percent, fold = today.data.percent, today.data.fold
    shutil.copytree("detector", f"table/mine/percent{percent}_fold{fold}")
    command = f"sweep mine.py --percents {percent} --folds {fold} --work-dir table --only table".split()
    assert main(command) == 0, capsys.readouterr().err
    assert "| mine | 0.0 |" in capsys.readouterr().out

    file = Path(today.data.root, "labels.json")
    labels = json.loads(file.read_text())
    file.write_text(
        json.dumps(labels | {"annotations": [box | {"bbox": [1, 1, 9, 9]} for box in labels["annotations"]]})
    )
    assert main(command) == 2
    assert "other images or labels" in capsys.readouterr().err


def test_each_detector_has_its_row_and_its_runs(table, monkeypatch):
    def choose(name, batch_size):
        return DetectorChoice({"type": name}, {"optimizer": {"type": "SGD"}})

    monkeypatch.setattr("mmconsistent.detection.swapping.choose_detector", choose)
    printed = table("--detectors", "hf:maker/detr", "configs/retina.py", "--detector", "yolo.pt")
    rows = [line.split(" | ") for line in printed.splitlines()[2:5]]
    assert rows == [[f"| demo+{name}", "– (missing folds: 1) |"] for name in ("detr", "retina", "yolo.pt")]


def test_the_table_gives_mean_and_deviation_and_keeps_names_as_text(tmp_path):
    markdown = write_tables({"=a_b|c": {1: {1: 0.2, 2: 0.22, 3: 0.24}, 10: {1: None}}}, tmp_path)
    assert markdown.splitlines()[2] == r"| =a_b\|c | 22.0 ± 2.0 | – (missing folds: 1) |"
    assert r"=a\_b\textbar{}c & 22.0 $\pm$ 2.0 &" in (tmp_path / "table.tex").read_text()
    assert list(csv.reader((tmp_path / "table.csv").open()))[1] == ["'=a_b|c", "1", "22.0", "2.0", ""]
