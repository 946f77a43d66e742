import copy
import json
import math
import os
import sys
from importlib.util import find_spec

import pytest
import torch
from PIL import Image, UnidentifiedImageError

import mmconsistent
from mmconsistent.detection.detectors import yolo
from mmconsistent.detection.detectors.kinds import choose_detector
from mmconsistent.engine.opening import open_model
from mmconsistent.errors import UserError
from mmconsistent.recipes import load_recipe
from mmconsistent.workflows.fit_data import FitData
from mmconsistent.workflows.planning import plan
from tests.detection.pretrained import (
    assert_onnx_gives_predicts_boxes,
    assert_pseudo_boxes_change_the_gradient,
    assert_resumes_exactly,
    assert_same_boxes,
    picture,
    predicted,
    predictor_of,
    runner_of,
    started,
    train,
    view_of,
)
from tests.helpers import labeled_noise, quick_runner

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="needs the ultralytics extra")

NAMES = [*"9876543210", *(f"thing {number}" for number in range(30))]  # more than the 32 channels that the head gets


def random_model(description, model_class="DetectionModel"):
    """The library's own model, narrowed. Its norms have seen images, or every anchor would give the same score."""
    tasks = yolo._library().nn.tasks
    torch.manual_seed(0)
    config = tasks.yaml_model_load(description) | {"scales": {"n": [0.25, 0.125, 1024]}}
    model = getattr(tasks, model_class)(config, nc=len(NAMES), verbose=False)
    model.names = dict(enumerate(NAMES))
    with torch.no_grad():
        for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.momentum = 0.99  # a variance stays above 0.01, so that no score saturates
        model(torch.nn.functional.interpolate(torch.rand(8, 3, 8, 8), 64))
        for branch in yolo._class_branches(model.model[-1]):
            branch[-1].weight.mul_(5)
            branch[-1].bias.fill_(-3)
    return model.eval()


def saved(model, path):
    torch.save({"model": model, "train_args": {"imgsz": 64}}, path)
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yolo") / "Anna's"  # the library's loader drops an apostrophe
    folder.mkdir()
    return {name: saved(random_model(f"{name}.yaml"), folder / f"{name}.pt") for name in ("yolo26n", "yolov8n")}


@pytest.fixture(scope="module", params=["yolo26n", "yolov8n"])
def trained(request, files, scenes, tmp_path_factory):
    """YOLO26 finds boxes end to end here, and YOLOv8 with NMS."""
    file, settings = files[request.param], {"model.detector.end_to_end": request.param == "yolo26n"}
    return train(runner_of(file, scenes, tmp_path_factory.mktemp("run"), settings)), file, settings


def test_it_learns_from_pseudo_boxes_and_resumes_exactly(trained, scenes, tmp_path):
    runner, file, settings = trained
    assert_pseudo_boxes_change_the_gradient(runner)
    assert_resumes_exactly(file, scenes, runner.folder.path, tmp_path / "resumed", settings)


def test_training_keeps_the_norms_statistics_and_moves_the_backbone_least(files, scenes, tmp_path):
    """Adam's first step moves a weight by its rate."""
    runner = runner_of(files["yolo26n"], scenes, tmp_path, {"train_cfg.max_iters": 1, "lr_schedule.warmup_steps": 0})
    runner.load_or_resume()
    before = copy.deepcopy(runner.model.student.state_dict())
    after = train(runner).model.student.state_dict()
    moved = {name: float((after[name] - tensor).abs().max()) for name, tensor in before.items()}
    assert not any(change for name, change in moved.items() if "running_" in name)
    rates = {"1.conv": 1e-4, "10.cv2.conv": 1e-4, "13.cv2.conv": 4e-4, "23.cv3.0.1.1.conv": 4e-4, "23.cv3.0.2": 2e-3}
    assert {name: moved[f"model.{name}.weight"] for name in rates} == pytest.approx(rates, rel=0.01)


def test_fit_trains_a_file_alike_as_init_and_as_detector(files, scenes):
    data = FitData("detection", [scenes])
    recipe = plan("tiny", data, {"init": files["yolo26n"]})
    settings, optim_wrapper = choose_detector(str(files["yolo26n"]), 8)
    optim_wrapper["optimizer"]["fused"] = True  # the recipe's choice
    assert (recipe.model.detector, recipe.optim_wrapper) == (settings, optim_wrapper)


def test_fit_gives_it_no_longer_stages_for_more_labels(files, tmp_path):
    recipe = plan("tiny", labeled_noise(tmp_path, 100), {"detector": files["yolo26n"]})
    assert recipe.stages.main.steps == 600


def test_the_gpu_recipes_keep_their_unfused_optimiser(files):
    for name in ("few_labels_base", "consistent_teacher_coco10"):
        assert not load_recipe(name, detector=str(files["yolo26n"])).optim_wrapper.optimizer.get("fused")


def test_from_random_weights_the_norms_learn_their_statistics(files):
    settings = choose_detector(str(files["yolo26n"]), 8).settings
    detector = yolo.YOLODetector(settings | {"weights": None}, ["a"])
    detector.train(True)
    assert all(module.training for module in detector.network.modules())


def test_both_exports_give_predicts_boxes(trained, scenes, tmp_path):
    runner, _, settings = trained
    run, pixels, end_to_end = runner.folder.path, picture(scenes), settings["model.detector.end_to_end"]
    predictor = predictor_of(run)
    assert_onnx_gives_predicts_boxes(run, predictor, pixels, tmp_path / "model.onnx")

    mmconsistent.export(run, "detector", tmp_path / "model.pt")
    assert b"mmconsistent" not in (tmp_path / "model.pt").read_bytes()
    model, expected = yolo._library().YOLO(tmp_path / "model.pt"), predicted(predictor, pixels)
    assert list(model.names.values()) == list("0123456789")
    if not end_to_end:  # as in its validation; its ``predict`` gives an anchor one class only
        from ultralytics.utils.nms import non_max_suppression

        outputs = model.model(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)
        (rows,) = non_max_suppression(outputs, 0.001, 0.7, multi_label=True)
        assert_same_boxes(expected, rows[:, :4].clamp(0, 64), rows[:, 4], rows[:, 5])
    rows = model.predict(Image.fromarray(pixels), conf=0.001, nms=False if end_to_end else None)[0].boxes.data
    if end_to_end:
        assert_same_boxes(expected, rows[:, :4], rows[:, 4], rows[:, 5])
    assert rows[0].tolist() == pytest.approx([*expected.boxes[0], expected.scores[0], expected.labels[0]], abs=0.01)


@pytest.mark.parametrize(("name", "epoch"), [("yolo26n", 7), ("yolov8n", 0)])
def test_the_gradient_is_that_of_the_librarys_trainer(files, scenes, name, epoch):
    detector = started(files[name])
    detector.progress = epoch / 10
    views = [view_of(picture(scenes, 96, 64), [[12, 8, 60, 40], [48, 32, 72, 64]], [3, 0])]
    batch = detector.prepare([view_of(picture(scenes, 96, 64)[::-1].copy()), *views])
    theirs = copy.deepcopy(detector.network).train()
    theirs.args.epochs = 11
    criterion = theirs.init_criterion()
    for _ in range(epoch):
        criterion.update()
    boxes = torch.tensor([[36 / 96, 24 / 64, 48 / 96, 32 / 64], [60 / 96, 48 / 64, 24 / 96, 32 / 64]])
    targets = {"batch_idx": torch.ones(2), "cls": torch.tensor([3.0, 0.0]), "bboxes": boxes}
    (criterion(theirs(batch[0]), targets)[0].sum() / 2).backward()

    detector.network.train()
    sum(detector.loss_sums(batch).normalised().values()).backward()
    gradients = [{name: p.grad for name, p in network.named_parameters()} for network in (detector.network, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_another_class_list_keeps_the_branches_and_the_known_classes(files, scenes):
    whole, own = started(files["yolo26n"]), started(files["yolo26n"], ["new", "Thing_7"])
    images = whole.prepare([view_of(picture(scenes))])[0]
    before, after = (detector.twin().candidates(images) for detector in (whole, own))
    torch.testing.assert_close(after.boxes, before.boxes)
    torch.testing.assert_close(after.logits[..., 1], before.logits[..., NAMES.index("thing 7")])
    weights = own.network.state_dict()
    assert weights["model.23.one2one_cv3.0.2.bias"].tolist() == pytest.approx([math.log(5 / 2 / 80**2), -3])
    norms = {(m.momentum, m.eps) for m in own.network.modules() if isinstance(m, torch.nn.BatchNorm2d)}
    assert norms == {(0.03, 1e-3)}
    assert not started(files["yolov8n"]).network.model[-1].dfl.conv.weight.requires_grad


def test_a_file_starts_a_run_and_teaches_another_detector(files, scenes, tmp_path):
    other = random_model("yolo26n.yaml")
    other.model[0].conv.weight.data.fill_(0.25)
    runner = runner_of(files["yolo26n"], scenes, tmp_path / "init", init=saved(other, tmp_path / "other.pt"))
    runner.load_or_resume()
    assert (runner.model.teacher.model[0].conv.weight == 0.25).all()

    teacher = {"type": "FrozenTeacher", "file": str(files["yolov8n"])}
    runner = runner_of(None, scenes, tmp_path / "taught", {"model.teacher": teacher})
    runner.model.begin_stage(runner.data, resumed=False)
    assert_pseudo_boxes_change_the_gradient(runner)


def test_mixed_precision_gives_float32_boxes_and_losses(files, scenes):
    detector = started(files["yolov8n"])
    batch = detector.prepare([view_of(picture(scenes), [[8, 8, 40, 40]], [1])] * 2)
    with torch.autocast("cpu", torch.bfloat16):
        terms, (found, _) = detector.loss_sums(batch).terms, detector.twin().find_boxes(batch)
    assert {value.dtype for value in (*terms.values(), found.bboxes, found.scores)} == {torch.float32}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "print('ran')"}, "print"),
        ({"backbone": [[-1, 1, "TorchVision", [512, "resnet18", "DEFAULT"]]]}, "TorchVision"),
        ({"backbone": [[-1, 1, "torch_load", []]]}, "torch_load"),
        ({"backbone": [[-1, 1, "Conv", [16, "ast"]]]}, "ast"),
        ({"head": "yolo26n.yaml"}, "not the JSON text"),
    ],
)
def test_a_checkpoint_with_another_architecture_is_refused(trained, tmp_path, change, message):
    stored = torch.load(trained[0].folder.best, weights_only=True)
    settings = stored["meta"]["config"]["model"]["detector"]
    settings["architecture"] = json.dumps(json.loads(settings["architecture"]) | change)
    torch.save(stored, tmp_path / "edited.pth")
    with pytest.raises(UserError, match=message):
        open_model(tmp_path / "edited.pth")


def test_files_that_are_no_trainable_detector_are_refused(files, scenes, tmp_path):
    changed, with_code = random_model("yolov8n.yaml"), random_model("yolov8n.yaml")
    changed.model[0].act, with_code.extra = torch.nn.Tanh(), os.getcwd
    models = {
        "Segment head": random_model("yolov8n-seg.yaml", "SegmentationModel"),
        "Pose head": random_model("yolov8n-pose.yaml", "PoseModel"),
        "was fused": random_model("yolov8n.yaml").fuse(verbose=False),
        "not those of the architecture": changed,
        "holds more than": with_code,
        "not a model that the ultralytics package saved": {},
    }
    for message, model in models.items():
        with pytest.raises(UserError, match=message):
            runner_of(saved(model, tmp_path / "model.pt"), scenes, tmp_path / "run")
    with pytest.raises(UserError, match="Download it from Ultralytics"):
        quick_runner(scenes, tmp_path / "run", detector="yolo26n.pt")
    with pytest.raises(UserError, match="needs a one-to-one head"):
        started(files["yolov8n"], end_to_end=True)


def test_the_library_stays_offline_and_leaves_the_process_alone(files, tmp_path):
    allowed = set(torch.serialization.get_safe_globals())
    open_model(files["yolo26n"])
    assert set(torch.serialization.get_safe_globals()) == allowed
    utils = yolo._library().utils
    assert (utils.ONLINE, utils.AUTOINSTALL, utils.SAFE_LOAD) == (False, False, True)
    assert not utils.SETTINGS_FILE.exists() and "YOLO_OFFLINE" not in os.environ
    (tmp_path / "text.jpg").write_text("no image")
    with pytest.raises(UnidentifiedImageError):
        Image.open(tmp_path / "text.jpg")


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics.nn.tasks", None)
    with pytest.raises(UserError, match=r'pip install "\.\[ultralytics\]"'):
        yolo._library.__wrapped__()
