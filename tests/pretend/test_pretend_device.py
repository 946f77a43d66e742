"""Every task and kind of detector on the pretend device, on one rank and on two."""

import math
import shutil
from importlib.util import find_spec

import numpy as np
import pytest

from mmconsistent.reports.run_files import read_history
from tests.classification.leaves import write_kaggle
from tests.helpers import weights_of
from tests.openworld.small import write_colours
from tests.pretend import jobs
from tests.pretend.device import IS_POSSIBLE
from tests.pretend.processes import PretendRanks

pytestmark = pytest.mark.skipif(not IS_POSSIBLE, reason="needs a recent torch, and a machine without a GPU")
VARIANTS = ("anchors in float16", "fit's stages")  # of our dense detector; they exchange nothing of their own
SCORED_ON_TWO = ("our additions", "SupCon", "UniCLR", "few-shot", "discovery", "distillation")  # one for each evaluator
WITHOUT_CLASSES = ("UniCLR", "SupCon on boxes", "few-shot", "distillation")
# The teacher's boxes, once or twice; the thresholds, for accepted and for doubtful boxes; the values at the end.
WAITS = {"our additions": 5, "anchors in float16": 4}


@pytest.fixture(scope="module")
def inputs(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    found = {"scenes": scenes, "leaves": write_kaggle(folder / "leaves")}
    found["colours"] = write_colours(folder / "colours", range(9), 8)
    if find_spec("ultralytics"):
        from tests.detection.test_yolo import random_model, saved

        found["Ultralytics"] = saved(random_model("yolov8n.yaml"), folder / "yolo.pt")
    if find_spec("transformers"):
        from tests.detection.test_huggingface import write_model

        found["Transformers"] = write_model("detr", folder / "detr")
    return found


@pytest.fixture(scope="module")
def on_ranks():
    with PretendRanks(1) as one, PretendRanks(2) as two:
        yield {1: one, 2: two}


def logged(run):
    return [record["train"] for record in read_history(run) if "train" in record]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, ranks) for name in jobs.RECIPES for ranks in (1, 2) if ranks == 1 or name not in VARIANTS],
)
def test_it_trains_scores_and_saves_for_any_machine(name, ranks, on_ranks, inputs, tmp_path):
    if name in ("Ultralytics", "Transformers") and name not in inputs:
        pytest.skip(f"needs the {name.lower()} extra")
    validates = ranks == 1 or name in SCORED_ON_TWO
    waits = on_ranks[ranks](jobs.train_named, name, inputs, tmp_path, validates).waits
    last = logged(tmp_path)[-1]
    assert 0 < last["grad_norm"] < math.inf
    assert last.get("pseudo_boxes_per_image", 1) > 0
    if name in WAITS:
        assert waits.total() == WAITS[name], waits
    if validates:
        assert all(tensor.is_cpu for tensor in weights_of(tmp_path / "best.pth").values())
    if ranks == 1 and name not in (*WITHOUT_CLASSES, *VARIANTS):
        assert np.isfinite(on_ranks[1](jobs.predict, tmp_path)).all()


def test_a_cpus_run_resumes_on_it_and_takes_the_same_step(on_ranks, scenes, detection_run, tmp_path):
    for name in ("step_3.pth", "history.jsonl"):
        shutil.copy(detection_run / name, tmp_path)
    on_ranks[1](jobs.resume_demo, scenes, tmp_path)
    assert logged(tmp_path)[3] == pytest.approx(logged(detection_run)[3], rel=1e-3)


def test_a_planted_tensor_on_the_host_is_found(on_ranks, inputs, tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)decode_deltas.*Expected all tensors to be on the same device"):
        on_ranks[1](jobs.train_with_a_grid_on_the_host, inputs, tmp_path)


def test_it_has_cudas_rules_and_waits(on_ranks):
    outcomes = {
        "x + host": "refused",
        "torch.cat([x, host])": "refused",
        "host[x.long()]": "refused",
        "x.numpy()": "refused",
        "torch.rand(3, device=x.device, generator=torch.Generator())": "refused",
        "torch.distributed.all_reduce(host)": "refused",
        "torch.distributed.all_reduce(x[::2])": "refused",
        "x + host[0]; x[x.long()]; x[x > 0] = 1; x.new_zeros(2)": 0,
        "host.to(x.device, non_blocking=True); large.pin_memory().to(x.device, non_blocking=True)": 0,
        "large.to(x.device, non_blocking=True)": 1,
        "x.new_tensor([1]); x[0] = 1; x[[0, 1]]": 3,
        "x[x > 0]; x.nonzero(); bool(x[0]); x.tolist()": 4,
    }
    assert {code: on_ranks[1](jobs.outcome_of, code) for code in outcomes} == outcomes


def test_the_papers_step_waits_as_often_for_any_number_of_images(on_ranks, inputs, tmp_path):
    few, many, shared = (
        on_ranks[ranks](jobs.take_the_papers_step, images, inputs, tmp_path / str(images))
        for ranks, images in ((1, 2), (1, 6), (2, 4))
    )
    assert few.waits == many.waits
    assert (many.waits.total(), shared.waits.total()) == (3, 4), shared.waits
    assert many.launches.total() - few.launches.total() <= 4 * 20  # each image's views are uploaded and normalised
