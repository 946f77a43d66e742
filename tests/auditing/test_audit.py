import csv
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from mmconsistent.auditing import second_opinion
from mmconsistent.auditing.boxes import weigh_boxes
from mmconsistent.auditing.findings import Doubts, Evidence, ranked
from mmconsistent.cli.main import main
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import read_detection
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.runner import StepRunner
from mmconsistent.workflows.auditing import audit
from tests.classification.leaves import small_recipe, write_folders

FAULTS = {0: "missed object", 1: "wrong class", 2: "loose box", 3: "spurious box"}


def colours_of_cells(images):
    return torch.nn.functional.adaptive_avg_pool2d(images.float(), 6)


@pytest.fixture
def small_backbone(monkeypatch):
    settings = {"type": "TimmBackbone", "name": "test_resnet", "weights": None}
    monkeypatch.setattr(second_opinion, "BACKBONE", settings)
    monkeypatch.setattr("mmconsistent.auditing.boxes.EXAMPLES", 60)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """Images of a red and a blue square, as they truly are, and with a fault in each of the first four."""
    folder, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    corners = rng.integers(8, 24, (40, 2, 2)) + np.array([[0, 0], [48, 0]])
    boxes = np.concatenate([corners, corners + 16], axis=2).astype(float)
    for index, own in enumerate(boxes):
        picture = Image.fromarray(rng.integers(0, 90, (8, 8, 3), np.uint8)).resize((96, 96))
        for box, colour in zip(own, ("red", "blue"), strict=True):
            ImageDraw.Draw(picture).rectangle(box.tolist(), colour)
        picture.save(folder / f"{index}.png")
    true = np.c_[np.arange(80) // 2, boxes.reshape(-1, 4), np.full(80, 0.95), np.arange(80) % 2]
    faulty = np.insert(true, 8, [3, 40, 70, 56, 86, 0.95, 0], axis=0)
    faulty[2, 6] = 1
    faulty[4, 1:5] += [6, 0, 8, 4]
    faulty = faulty[1:]
    paths, parts = [folder / f"{index}.png" for index in range(40)], {"owners": faulty[:, 0], "labels": faulty[:, 6]}
    labelled = DetectionSet.build(classes=("red", "blue"), paths=paths, sizes=[96] * 80, boxes=faulty[:, 1:5], **parts)
    return labelled, true, faulty


@pytest.mark.parametrize("is_seen", [False, True])
def test_each_kind_of_fault_leads_even_if_the_model_has_learnt_it_by_heart(squares, is_seen):
    labelled, true, faulty = squares
    rows = np.insert(faulty, 0, true[0] * [1, 1, 1, 1, 1, 0.01, 1], axis=0) if is_seen else true
    evidence = Evidence(*weigh_boxes(labelled, rows, np.full(2, 0.5), np.full(40, is_seen), colours_of_cells), [])
    findings = ranked(evidence.findings(evidence.doubts.scores()))
    first = {}
    for finding in findings:
        first.setdefault(list(labelled.paths).index(finding.image), finding)
    assert {index: finding.problem for index, finding in list(first.items())[:4]} == FAULTS
    assert (first[0].box, first[0].suggestion) == (tuple(true[0, 1:5]), "red")
    assert (first[1].label, first[1].suggestion) == ("blue", "red")


def test_a_model_may_speak_against_the_labels_that_it_learnt_but_not_for_them():
    doubts = Doubts(np.array([-5, -5, 2, np.nan]), np.full(4, 1.0), np.full(4, -1.0), np.array([0, 1, 1, 1], bool))
    assert doubts.scores() == pytest.approx([0.0067, 0.5, 0.8808, 0.5], abs=1e-4)


def test_a_head_never_judges_what_it_learnt_nor_a_class_that_it_hardly_knows():
    targets = np.r_[np.arange(40) % 2, 2]
    probabilities = second_opinion.out_of_fold(10 * np.eye(41), targets, 3, np.arange(41) % 5)  # each row unlike all
    assert probabilities[:, :2] == pytest.approx(0.5, abs=0.05)
    assert np.isnan(probabilities[:, 2]).all()


def test_copies_share_a_fold(squares, tmp_path):
    paths = list(squares[0].paths)
    folds = second_opinion.deal_folds([*paths, *(shutil.copy(path, tmp_path) for path in paths[:7])])
    assert (folds[40:] == folds[:7]).all()
    assert len(set(folds)) == 5
    assert second_opinion.deal_folds(paths[:1]).tolist() == [0]


def test_the_command_audits_every_part_and_overwrites_nothing(detection_run, scenes, small_backbone, tmp_path, capsys):
    arguments = ["audit", str(detection_run), "--data", str(scenes), "--out", str(tmp_path / "audit.csv")]
    assert main(arguments) == 0
    assert "of 29 images" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "audit.csv").read_text().splitlines()))
    assert list(rows[0])[:7] == ["image", "problem", "score", "xmin", "ymin", "xmax", "ymax"]
    assert (scores := [float(row["score"]) for row in rows]) == sorted(scores, reverse=True)
    assert len({(tmp_path / row["image"]).resolve(strict=True) for row in rows}) == 29
    assert (tmp_path / "audit.html").read_text().count('src="data:image/jpeg') == min(len(rows), 60)
    assert main(arguments) == main([*arguments[:-1], str(tmp_path / "audit.json")]) == 2
    assert re.search("exists already.*\n.*a new .csv file", capsys.readouterr().err)

    checkpoint, val = load_checkpoint(detection_run), read_detection(scenes, split="val").paths
    assert not second_opinion.may_have_trained_on(checkpoint, val).any()
    checkpoint.path, checkpoint.extras = None, {}  # as another library's model
    assert second_opinion.may_have_trained_on(checkpoint, val).all()


def test_a_classifiers_wrong_label_comes_first_and_names_stay_text(small_backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(StepRunner, "_write_results", lambda self: None)
    monkeypatch.setattr(second_opinion.FrozenFeatures, "__call__", lambda self, images: colours_of_cells(images))
    data = write_folders(tmp_path / "data", 12, ("=red", "<script>"))
    (data / "=red/0.png").rename(data / "<script>/odd.png")
    StepRunner(small_recipe("cassava_linear_tiny", data, tmp_path / "run", 2)).train()
    result = audit(tmp_path / "run", data, out=tmp_path / "audit.csv")
    assert (len(result.findings), result.notes) == (24, [])
    image, problem, *_, label, suggestion = (tmp_path / "audit.csv").read_text().splitlines()[1].split(",")
    assert (image, problem, label, suggestion) == ("data/<script>/odd.png", "wrong class", "<script>", "'=red")
    assert "<script>" not in result.page.read_text()


def test_sets_too_small_for_a_second_opinion_crowds_and_unknown_classes(squares):
    labelled, true, _ = squares
    few = labelled.subset([0, 1])  # the first lacks its red box, and the second calls it blue
    few.crowd[-1] = True
    rows = true[:4][true[:4, 6] == 0]  # the model knows red alone
    doubted = weigh_boxes(few, rows, np.array([0.5, np.nan]), np.ones(2, bool), colours_of_cells)
    evidence = Evidence(*doubted, ["blue"])
    findings = ranked(evidence.findings(evidence.doubts.scores()))
    assert {(finding.problem, finding.suggestion) for finding in findings} >= {("missed object", "red")}
    assert tuple(few.boxes[-1]) not in {finding.box for finding in evidence.suspects}
    lacking, unchecked = evidence.notes()
    assert "lacks 'blue'" in lacking
    assert "too few examples" in unchecked
