"""Counts the operations that would make the host wait for a GPU: reading a value, or a size that depends on values."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mmconsistent.detection.teaching.pseudo_labels import set_targets
from tests.helpers import quick_runner


class Waits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        by_mask = (
            name.startswith("index")
            and isinstance(args[1], list)
            and any(getattr(index, "dtype", None) == torch.bool for index in args[1])
        )
        if by_mask or name in ("_local_scalar_dense", "nonzero", "masked_select", "bincount", "_unique2", "nms"):
            self.counts[name] += 1
        return operation(*args, **(kwargs or {}))


def model_and_views(scenes, tmp_path, settings):
    runner = quick_runner(scenes, tmp_path, settings | {"model.unlabeled.start_step": 0})
    runner.load_or_resume()
    runner.folder.release()
    runner.model.begin_stage(runner.data, resumed=False)
    batch = runner.train_loop.stage.source.load(0, 0, 1)
    names = ("sup", "unsup_teacher", "unsup_student")
    return runner.model.train(), *(runner.model.learner.student.prepare(batch[name]) for name in names)


def test_the_students_passes_never_wait_with_the_sync_free_assigner(scenes, tmp_path):
    for sync_free in (False, True):
        settings = {"model.detector.train_cfg.assigner.sync_free": sync_free}
        model, labeled, weak, strong = model_and_views(scenes, tmp_path, settings)
        set_targets(model.pseudo_labels([weak]), [weak], [strong])
        with Waits() as waits:
            for batch in (labeled, strong):
                sum(model.learner.student.loss_sums(batch).terms.values()).backward()
        assert set(waits.counts) == (set() if sync_free else {"nonzero"})


def test_labelling_waits_a_fixed_number_of_times_for_each_image(scenes, tmp_path):
    """All of these follow NMS, so little work is queued behind them."""
    settings = {"model.pseudo_filter.type": "FixedThreshold", "model.ignore_above": None}
    model, _, weak, strong = model_and_views(scenes, tmp_path, settings)
    with Waits() as waits:
        set_targets(model.pseudo_labels([weak]), [weak], [strong])
    assert waits.counts == {"nonzero": 4, "nms": 4, "index": 20}
