"""What ``test_two_ranks.py`` computes, in one process and under torchrun: ``python -m ... DATA OUT``."""

import sys
from pathlib import Path

import torch
from mmengine.dist import get_rank, get_world_size

from mmconsistent.classification import ClassificationData, ClassificationEvaluator, ImageBatches
from mmconsistent.contrastive import ContrastiveClassifier, SupCon, UniCLR
from mmconsistent.data.samplers import share_of
from mmconsistent.engine.distributed import average_over_ranks, join_job, leave_job
from mmconsistent.engine.interfaces import Step

NO_BATCH_NORM = {"type": "TimmBackbone", "name": "test_convnext", "weights": None}


def one_step(model, batches, parts):
    micro_batches = [batches.load(0, part, parts) for part in share_of(parts, get_rank(), get_world_size())]
    loss = model.train().accumulate_gradients(micro_batches, Step(0, 1))["loss"].clone()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])
    average_over_ranks([loss, gradients])
    return {"loss": loss, "gradient norm": gradients.norm(), "gradients": gradients / gradients.abs().max()}


def results(root: Path) -> dict:
    data, found = ClassificationData(str(root), 32), {}
    batches = ImageBatches(data, 0, 7, views=2, augment={"rotation": 15, "brightness": 0.4})
    parts = 3 if get_world_size() == 2 else 1  # one rank gets one micro-batch, the other two
    for name, method, objective in (
        ("SupCon", {"type": "SupCon"}, "contrast"),
        ("SimCLR", {"type": "SupCon", "use_labels": False, "anchors": "first"}, "contrast"),
        ("TSC", {"type": "TSC", "queue_size": 16}, "targeted"),
    ):
        torch.manual_seed(0)
        model = ContrastiveClassifier(data.classes, NO_BATCH_NORM, method)
        model.begin_stage(data, resumed=False, objective=objective)
        found[name] = one_step(model, batches, parts) | dict(model.method.named_buffers())

    with torch.no_grad():
        for batch_size in (2, 32):  # the second leaves a rank without images
            evaluation = ClassificationEvaluator(data, batch_size=batch_size).evaluate(model.eval())
            found[f"scores at batch {batch_size}"] = evaluation.scores

    torch.manual_seed(0)
    plain = {"hidden": 16, "batch_norm": False}
    model = UniCLR((), NO_BATCH_NORM, "SimWhitening", projector=plain | {"final_norm": False}, predictor=plain)
    found["UniCLR"] = one_step(model, batches, parts)

    # Rank 0 holds a single row, which has no positive.
    own = slice(None) if get_world_size() == 1 else (slice(1), slice(1, None))[get_rank()]
    torch.manual_seed(0)
    rows, labels = torch.randn(5, 4, requires_grad=True), torch.tensor([0, 1, 1, 2, 2])
    SupCon(model, 4, 3).loss(rows[own], labels[own], torch.arange(5)[own], views=1)[0].backward()
    average_over_ranks([rows.grad])
    found["a rank without anchors"] = rows.grad
    return found


if __name__ == "__main__":
    join_job()
    torch.save(results(Path(sys.argv[1])), Path(sys.argv[2]) / f"{get_rank()}.pt")
    leave_job()
