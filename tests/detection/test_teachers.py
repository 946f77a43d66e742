"""Teachers as parts, and stages."""

import shutil

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image

import mmconsistent
from mmconsistent.detection.data.views import ViewRecipe
from mmconsistent.detection.inference.detect import detect
from mmconsistent.detection.teaching.fusion import fuse_boxes
from mmconsistent.detection.teaching.lessons import paint_out_ignored
from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.engine.interfaces import Step
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_history
from tests.detection.test_teacher_student import model_and_batches
from tests.helpers import assert_same_weights, quick_runner, weights_of

ALL_PASS = {"model.pseudo_filter": {"type": "FixedThreshold", "threshold": 0.0}}
AVERAGE = {"type": "MovingAverageTeacher"}


def found(boxes, scores, labels):
    return InstanceData(
        bboxes=torch.tensor(boxes).float().view(-1, 4), scores=torch.tensor(scores), labels=torch.tensor(labels).long()
    )


def test_fusion_averages_boxes_by_score_and_counts_a_miss_as_zero():
    first = found([[0, 0, 10, 10], [0, 0, 10, 9], [50, 50, 60, 60]], [0.6, 0.3, 0.5], [0, 0, 1])
    second = found([[1, 1, 11, 11], [20, 20, 30, 30]], [0.2, 0.6], [0, 0])
    fused = fuse_boxes([first, second, found([], [], [])], torch.tensor([2, 1]), 0.55)
    assert fused.labels.tolist() == [1, 0, 0]
    assert fused.scores.tolist() == pytest.approx([0.5, 0.4, 0.3])
    assert fused.bboxes[1].tolist() == pytest.approx([0.25, 0.25, 10.25, 10.25])
    assert len(fuse_boxes([found([], [], [])] * 2, torch.tensor([2, 2]), 0.55)) == 0


def test_doubtful_boxes_are_painted_out_but_for_the_targets():
    sample = DetDataSample()
    sample.ignored_instances, sample.gt_instances = found([[0, 0, 4, 2]], [1.0], [0]), found([[3, 0, 6, 6]], [1.0], [0])
    images, _ = paint_out_ignored((torch.ones(1, 3, 6, 6), [sample]), 0.0)
    assert images[0, 0].eq(0).nonzero().tolist() == [[y, x] for y in range(2) for x in range(3)]


def test_other_custom_hooks_leave_the_teacher_moving_as_it_did(scenes, detection_run, tmp_path):
    quick_runner(scenes, tmp_path, {"custom_hooks": [{"type": "EmptyCacheHook"}]}).train()
    assert_same_weights(tmp_path / "step_4.pth", detection_run / "step_4.pth")


def test_the_hooks_decay_replaces_the_models(scenes, tmp_path):
    model = quick_runner(scenes, tmp_path, {"custom_hooks.0.decay": 0.0, "train_cfg.max_iters": 2}).train()
    torch.testing.assert_close(model.teacher.state_dict(), model.student.state_dict(), rtol=0, atol=0)


def test_pseudo_boxes_change_the_gradient(scenes, tmp_path):
    model, source = model_and_batches(scenes, tmp_path, ALL_PASS | {"model.ignore_above": None})
    results = []
    for threshold in (0.0, 1.0):
        model.zero_grad()
        model.pseudo_filter.thresholds.fill_(threshold)
        values = model.accumulate_gradients([source.load(2, 0, 1)], Step(2, 4))
        results.append((values["pseudo_boxes_per_image"], model.student.bbox_head.reg_out.weight.grad.clone()))
    assert results[0][0] > 0 == results[1][0]
    assert not torch.allclose(results[0][1], results[1][1])


@pytest.mark.parametrize("kind", ["file", "average"])
def test_a_teacher_reads_a_large_photo_at_its_own_size_and_answers_in_the_weak_view(
    kind, scenes, detection_run, tmp_path
):
    teacher = {"type": "FrozenTeacher", "file": str(detection_run)} if kind == "file" else AVERAGE
    settings = ALL_PASS | {"model.teacher": teacher | {"image_size": 160}}
    model, source = model_and_batches(scenes, tmp_path / "run", settings)
    Image.open(source.data.val.paths[0]).convert("RGB").resize((960, 480)).save(path := tmp_path / "large.jpg")
    detector = restore_model(load_checkpoint(detection_run)).predictor if kind == "file" else model.learner.average
    expected = detect(detector, [source.data.framing.resized(160).read(path)])[0]

    photo = source.data.framing.photo(path)
    assert photo.pixels.shape[1] < 960  # decoded small, as for training
    mirrored = ViewRecipe(96, (96, 96), flip=1.0)(photo, np.random.default_rng(0))
    boxes = model.pseudo_labels([model.learner.student.prepare([mirrored])])[0].boxes.bboxes
    x1, y1, x2, y2 = (expected.bboxes / 10).T
    assert len(boxes) > 0
    torch.testing.assert_close(boxes, torch.stack([96 - x2, y1, 96 - x1, y2], 1))


def staged(teacher_file):
    fused = [
        {"type": "FrozenTeacher", "student": "first"},
        {"type": "FrozenTeacher", "file": str(teacher_file)},
        AVERAGE,
    ]
    return {
        "model.other_detectors": {"first": None},
        "model.unlabeled": {"start_step": 0, "teacher_start_step": 0},
        "train_cfg": {"max_iters": 5, "checkpoint_interval": 1, "keep_checkpoints": 5, "log_interval": 1},
        "evaluator.probe_images": 2,
        "stages": {
            "learn": {"steps": 2, "model": {"student": "first", "unlabeled": {"weight": 0.0}}},
            "teach": {"steps": 3, "model": {"teacher": {"type": "FusedTeacher", "teachers": fused}}},
        },
    }


@pytest.fixture(scope="module")
def staged_run(scenes, detection_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    quick_runner(scenes, folder, staged(detection_run)).train()
    return folder


def test_each_stage_trains_its_own_student(staged_run):
    def moved(prefix, first, last):
        before, after = weights_of(staged_run / f"step_{first}.pth"), weights_of(staged_run / f"step_{last}.pth")
        return any(not torch.equal(before[key], after[key]) for key in before if key.startswith(prefix))

    prefixes = ("others.first.student.", "others.first.teacher.", "student.", "teacher.")
    assert [moved(prefix, 1, 2) for prefix in prefixes] == [True, True, False, False]
    assert [moved(prefix, 2, 5) for prefix in prefixes] == [False, False, True, True]
    logged = [record["train"] for record in read_history(staged_run) if "train" in record]
    assert ["pseudo_boxes_per_image" in values for values in logged] == [False, False, True, True, True]
    assert logged[-1]["pseudo_boxes_per_image"] > 0


def test_a_checkpoint_predicts_with_its_stages_student(staged_run):
    for step, prefix in ((2, "others.first.teacher."), (5, "teacher.")):
        network = mmconsistent.load(staged_run / f"step_{step}.pth").predictor.detector.network
        stored = weights_of(staged_run / f"step_{step}.pth")[f"{prefix}bbox_head.cls_out.weight"]
        assert torch.equal(network.bbox_head.cls_out.weight.cpu(), stored)


def copy_up_to(run, step, folder):
    folder.mkdir()
    for name in ("config.py", "history.jsonl", f"step_{step}.pth", *(path.name for path in run.glob("split*"))):
        shutil.copy(run / name, folder)
    return folder


@pytest.mark.parametrize("step", [1, 2, 3])
def test_resume_is_exact_within_and_between_stages(step, staged_run, scenes, detection_run, tmp_path):
    folder = copy_up_to(staged_run, step, tmp_path / "run")
    quick_runner(scenes, folder, staged(detection_run), resume=True).train()
    assert_same_weights(folder / "step_5.pth", staged_run / "step_5.pth")


def test_resume_refuses_a_teacher_file_with_other_weights(staged_run, scenes, detection_run, tmp_path):
    folder = copy_up_to(staged_run, 3, tmp_path / "run")
    with pytest.raises(UserError, match="teacher's weights"):
        quick_runner(scenes, folder, staged(staged_run / "step_2.pth"), resume=True).train()


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"student": "frist"}, "Did you mean 'first'"),
        ({"teacher": {"type": "FrozenTeacher", "student": "main"}}, "earlier stage"),
        ({"teacher": {"type": "FrozenTeacher", "file": "missing.pth"}}, "missing.pth"),
    ],
)
def test_a_later_stages_mistake_is_refused_before_the_first_step(stage, message, scenes, detection_run, tmp_path):
    settings = staged(detection_run)
    settings["stages"]["teach"]["model"] = stage
    with pytest.raises(UserError, match=message):
        quick_runner(scenes, tmp_path, settings).train()
    assert not list(tmp_path.glob("*.pth"))


def test_a_teacher_that_lacks_a_class_teaches_only_beside_one_that_has_it(scenes, detection_run, tmp_path):
    frozen, classes = {"type": "FrozenTeacher", "file": str(detection_run)}, ["new", *"9876543210"]
    with pytest.raises(UserError, match="no class 'new'"):
        model_and_batches(scenes, tmp_path / "a", {"model.teacher": frozen, "data.classes": classes})
    fused = {"type": "FusedTeacher", "teachers": [frozen, AVERAGE]}
    model, source = model_and_batches(scenes, tmp_path / "b", {"model.teacher": fused, "data.classes": classes})
    assert model._teaching.voters.tolist() == [1] + [2] * 10
    views = source.data.framing.read(source.data.val.paths[0])
    own = model._teaching.members[0].find(model.learner.student.prepare(views))[0]
    stored = detect(restore_model(load_checkpoint(detection_run)).predictor, [views])[0]
    assert [classes[label] for label in own.labels] == [str(label) for label in stored.labels.tolist()]
