import numpy as np
import pytest
import torch

from mmconsistent.detection.data.views import Photo, plain_view
from mmconsistent.detection.detectors import asa
from mmconsistent.detection.inference.detect import detect
from mmconsistent.detection.teaching.health import training_warnings
from mmconsistent.detection.teaching.schedule import UnlabeledSchedule
from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.engine.config import read_config
from mmconsistent.engine.ema import update_ema
from mmconsistent.engine.interfaces import Step
from mmconsistent.engine.registry import MODELS, build
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_history, read_metrics
from tests.helpers import quick_runner, weights_of

FROZEN_NORM = {"model.detector.backbone.norm_eval": True}


def model_and_batches(scenes, tmp_path, settings=None):
    runner = quick_runner(scenes, tmp_path, settings)
    runner.load_or_resume()
    runner.folder.release()
    source = runner.train_loop.stage.source
    runner.model.begin_stage(runner.data, resumed=False)
    source.prepare(runner.model)
    return runner.model.train(), source


def random_view(height=96, width=96):
    return [plain_view(Photo.of(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)), 96)]


def test_the_coco_model_has_the_released_parameter_counts():
    model = build(MODELS, read_config("consistent_teacher_coco10").model, classes=[str(label) for label in range(80)])
    assert sum(parameter.numel() for parameter in model.student.parameters()) == 32_444_901
    assert sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad) == 32_219_557
    assert sum(parameter.numel() for parameter in model.student.bbox_head.parameters()) == 5_068_197
    assert model.student.data_preprocessor.mean.flatten().tolist() == pytest.approx([123.675, 116.28, 103.53])


def test_the_unlabelled_loss_starts_at_its_step_and_is_logged(detection_run):
    logged = [record["train"] for record in read_history(detection_run) if "train" in record]
    assert [values["unlabeled_weight"] for values in logged] == [0, 0, 1, 1]
    assert [values["unsup_loss_cls"] > 0 for values in logged] == [False, False, True, True]
    assert {"pseudo_boxes_per_image", "threshold", "thresholds/0", "thresholds/9"} <= logged[1].keys()
    log = next(detection_run.glob("*/*.log")).read_text()
    assert "4 labelled + 4 unlabelled images" in log
    assert "left" in log


def test_the_student_sees_no_unlabelled_image_while_the_weight_is_zero(scenes, tmp_path):
    model, source = model_and_batches(scenes, tmp_path)
    passes = []
    model.student.backbone.register_forward_hook(lambda *_: passes.append(1))
    model.accumulate_gradients([source.load(1, 0, 1)], Step(1, 4))
    assert len(passes) == 1
    assert model.pseudo_filter.queues.any()


def test_asa_assigns_every_labelled_and_unlabelled_image(scenes, tmp_path, monkeypatch):
    model, source = model_and_batches(scenes, tmp_path, {"batches.unlabeled": 3})
    images, original = [], asa.asa_assign
    monkeypatch.setattr(
        asa, "asa_assign", lambda *args, **kwargs: images.append(len(args[1])) or original(*args, **kwargs)
    )
    model.accumulate_gradients([source.load(2, 0, 1)], Step(2, 4))
    assert images == [4, 3]


def test_accumulation_gives_the_gradients_of_one_pass(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its rounding depends on the batch size
    everything_passes = {"model.pseudo_filter": {"type": "FixedThreshold", "threshold": 0.0}}
    model, source = model_and_batches(scenes, tmp_path, FROZEN_NORM | everything_passes)
    results = []
    for parts in (1, 4):
        model.zero_grad()
        values = model.accumulate_gradients(
            [source.load(2, part, parts) for part in range(parts)], Step(2, 4, 1 / parts)
        )
        results.append((values["loss"], torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])))
    (loss, gradient), (accumulated_loss, accumulated) = results
    torch.testing.assert_close(accumulated_loss, loss)
    assert (accumulated - gradient).norm() < 1e-5 * gradient.norm()


def test_no_boxes_of_either_kind_give_the_same_finite_values(scenes, tmp_path):
    model, source = model_and_batches(scenes, tmp_path)
    batch = source.load(2, 0, 1)
    usual = model.accumulate_gradients([batch], Step(2, 4))
    model.teacher.bbox_head.post_processor.score_thr = 1.0
    batch["sup"] = [view._replace(boxes=view.boxes[:0], labels=view.labels[:0]) for view in batch["sup"]]
    empty = model.accumulate_gradients([batch], Step(2, 4))
    assert empty.keys() == usual.keys()
    assert all(np.isfinite(float(value)) for value in empty.values())
    assert empty["pseudo_boxes_per_image"] == empty["sup_loss_bbox"] == 0


def test_a_teacher_that_copies_the_student_predicts_like_it_under_live_batch_norm(detection_run):
    model, view = restore_model(load_checkpoint(detection_run)), random_view()
    assert not torch.equal(
        detect(model.learner.average, [view])[0].scores, detect(model.learner.student, [view])[0].scores
    )
    update_ema(model.teacher, model.student, 0)
    assert torch.equal(detect(model.learner.average, [view])[0].scores, detect(model.learner.student, [view])[0].scores)
    assert model.train().student.training
    assert not any(module.training for module in model.teacher.modules())


def test_an_images_detections_do_not_depend_on_its_batch(detection_run):
    teacher, wide = restore_model(load_checkpoint(detection_run)).predictor, random_view(30, 96)
    torch.testing.assert_close(detect(teacher, [random_view(), wide])[1].scores, detect(teacher, [wide])[0].scores)


def test_an_earlier_model_with_other_classes_starts_both_detectors(detection_run):
    checkpoint = load_checkpoint(detection_run)
    earlier = checkpoint.weights
    model = build(MODELS, checkpoint.meta.config["model"], classes=("new", "7"))
    model.start_from(earlier, tuple(checkpoint.meta.classes))
    for detector in (model.student, model.teacher):
        assert torch.equal(detector.backbone.model.conv1[0].weight, earlier["teacher.backbone.model.conv1.0.weight"])
        assert torch.equal(detector.bbox_head.cls_out.weight[1], earlier["teacher.bbox_head.cls_out.weight"][7])
        assert detector.bbox_head.cls_out.bias[0].item() == pytest.approx(-np.log(99))
    assert not model.pseudo_filter.queues.any()
    assert not model.started_trained


def test_an_earlier_model_of_the_same_classes_labels_from_the_first_step(scenes, detection_run, tmp_path):
    quick_runner(
        scenes, tmp_path, {"train_cfg.max_iters": 1, "optim_wrapper.optimizer.lr": 0.0}, init=detection_run
    ).train()
    assert read_history(tmp_path)[0]["train"]["unlabeled_weight"] == 1
    key = "teacher.neck.fpn_convs.0.conv.weight"
    assert torch.equal(weights_of(tmp_path / "best.pth")[key], weights_of(detection_run / "best.pth")[key])


def test_an_earlier_model_that_does_not_fit_is_refused(scenes, detection_run, tmp_path):
    with pytest.raises(UserError, match=r"does not fit.*reduce"):
        quick_runner(scenes, tmp_path, {"model.detector.bbox_head.alignment": "none"}, init=detection_run).train()


def test_an_earlier_model_whose_boxes_would_change_size_is_refused(scenes, detection_run, tmp_path):
    with pytest.raises(UserError, match=r"anchor_scale: 3.0 -> 6"):
        quick_runner(scenes, tmp_path, {"model.detector.bbox_head.anchor_scale": 6}, init=detection_run).train()


def test_teacher_and_student_both_learn(scenes, tmp_path):
    labels = {"labels": "annotations/instances_val.json"}
    settings = {
        "train_cfg.max_iters": 160,
        "train_cfg.log_interval": 40,
        "model.unlabeled.start_step": 140,
        "model.unlabeled.teacher_start_step": 130,
        "model.detector.test_cfg.score_thr": 0.05,
        "custom_hooks": [{"type": "EMATeacherHook", "decay": 0.9}],
        "batches.labeled_view.warps": [],
        "data.train": labels,
        "data.percent": 100,
        "data.unlabeled": {"images": "val"},
        "data.val": {"labels": "annotations/instances_train.json"},
        "evaluator.score_student": True,
    }
    runner = quick_runner(scenes, tmp_path, settings)
    runner.data.val = runner.data.labeled  # five scenes, to be learnt by heart
    runner.train()
    metrics = read_metrics(tmp_path)
    assert min(metrics["mAP"], metrics["student_mAP"]) > 0.4


HEALTHY = {
    "boxes_per_image": 4,
    "matched/labelled": 30,
    "unlabeled_weight": 2,
    "pseudo_boxes_per_image": 3,
    "pseudo_boxes/cat": 2,
    "pseudo_boxes/dog": 1,
}


@pytest.mark.parametrize(
    ("changes", "start_step", "expected"),
    [
        ({}, 10, []),
        ({"unlabeled_weight": 0}, 1000, ["never used"]),
        ({"matched/labelled": 0}, 10, ["box loss is 0"]),
        ({"pseudo_boxes_per_image": 0}, 10, ["almost no pseudo boxes"]),
        ({"pseudo_boxes/dog": 0}, 10, ["of one class"]),
    ],
)
def test_signs_of_trouble_give_warnings(changes, start_step, expected):
    warnings = training_warnings(HEALTHY | changes, Step(49, 1000), UnlabeledSchedule(start_step=start_step))
    assert len(warnings) == len(expected)
    assert all(text in warning for text, warning in zip(expected, warnings, strict=True))


def test_a_start_beyond_the_run_is_warned_of_in_the_report(scenes, tmp_path):
    quick_runner(scenes, tmp_path, {"train_cfg.max_iters": 1}).train()
    assert "never used" in (tmp_path / "report.html").read_text()
