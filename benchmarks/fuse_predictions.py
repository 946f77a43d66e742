"""Fuse the COCO files that `predict` wrote with several detectors, by the rule that fuses teachers in training."""

import argparse
from pathlib import Path

import numpy as np
import torch
from mmengine.structures import InstanceData

from mmconsistent.contrastive.scenes import read_scored_boxes
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.writers import write_detections
from mmconsistent.detection.teaching.fusion import fuse_boxes

IOU = 0.55  # FusedTeacher's


def boxes_of(found: DetectionSet, scores: np.ndarray, index: int) -> InstanceData:
    rows = found.span(index)
    columns = {"bboxes": found.boxes, "scores": scores.astype(np.float32), "labels": found.labels}
    return InstanceData(**{name: torch.from_numpy(values[rows]) for name, values in columns.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="of the same images and classes")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    members = [read_scored_boxes(file) for file in args.files]
    first = members[0][0]
    if any((found.paths, found.classes) != (first.paths, first.classes) for found, _ in members):
        parser.error("the files differ in their images or classes")
    voters = torch.full((len(first.classes),), len(members))
    images = [fuse_boxes([boxes_of(*member, index) for member in members], voters, IOU) for index in range(len(first))]
    owners, fused = np.repeat(range(len(first)), list(map(len, images))), InstanceData.cat(images)
    result = DetectionSet.build(
        classes=first.classes,
        paths=first.paths,
        sizes=first.sizes,
        owners=owners,
        boxes=fused.bboxes.numpy(),
        labels=fused.labels.numpy(),
    )
    write_detections(result, fused.scores.numpy(), args.out, "coco", input_root=Path(first.paths[0]).parent)


if __name__ == "__main__":
    main()
