"""The peer: a COCO-pretrained YOLO, fine-tuned by Ultralytics' own trainer on the labels alone."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.detection import DetectionData
from mmconsistent.scoring.box_metrics import mean_ap

# Its default nbs=64 takes too few steps on a few dozen images to be fair.
SETTINGS = {"epochs": 100, "batch": 8, "nbs": 8, "workers": 0, "val": False, "plots": False, "exist_ok": True}


def train_peer(weights: Path, data: DetectionData, image_size: int, folder: Path) -> float:
    """The mAP of its last weights, by our scorer."""
    dataset = _write_dataset(data, folder / "set")
    _yolo(weights, folder).train(data=dataset, imgsz=image_size, project=folder, name="run", **SETTINGS)
    return mean_ap(data.val, peer_detections(folder, data.val))


def peer_detections(folder: Path, val: DetectionSet) -> np.ndarray:
    """From its last weights and its own predictor, which takes the size that it trained at."""
    model, rows = _yolo(folder / "run/weights/last.pt", folder), []
    for position, path in enumerate(val.paths):
        found = model.predict(path, conf=0.001, verbose=False)[0].boxes.data.cpu().numpy()
        rows.append(np.column_stack([np.full(len(found), position), found]))
    return np.concatenate(rows)


def _yolo(weights: Path, folder: Path) -> Any:
    os.environ.update(
        YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", ULTRALYTICS_SAFE_LOAD="1", YOLO_CONFIG_DIR=str(folder)
    )
    import ultralytics.data.utils
    import ultralytics.utils.torch_utils

    ultralytics.settings.update({"sync": False})
    ultralytics.data.utils.check_font = lambda *_: None  # it would download one
    ultralytics.utils.torch_utils.NUM_THREADS = torch.get_num_threads()
    return ultralytics.YOLO(weights)


def _write_dataset(data: DetectionData, folder: Path) -> Path:
    labeled = data.labeled
    corners = labeled.clipped_boxes() / np.tile(labeled.sizes[labeled.owners], 2)
    rows = np.column_stack([labeled.labels, (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for position, path in enumerate(labeled.paths):
        shutil.copy(path, folder / f"images/{position}{Path(path).suffix}")
        np.savetxt(folder / f"labels/{position}.txt", rows[labeled.span(position)], "%.9g")
    about = {"path": str(folder), "train": "images", "val": "images", "names": list(data.classes)}
    (folder / "set.yaml").write_text(json.dumps(about))
    return folder / "set.yaml"
