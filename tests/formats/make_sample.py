"""Writes a sample of what users store, in today's formats: `python tests/formats/make_sample.py OUT.tar.xz`.

Run it once for each new format version, and never change an earlier sample.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import mmconsistent
from mmconsistent.backbones import TimmBackbone
from mmconsistent.cli.main import main
from mmconsistent.recipes import load_recipe
from mmconsistent.training import train

NET = {"name": "resnet10t", "weights": None, "timm_args": {"channels": [1, 1, 2, 2], "stem_width": 2, "stem_type": ""}}
BOTH = {
    "data.drop_val_copies": False,
    "optim_wrapper.optimizer": {"_delete_": True, "type": "SGD", "lr": 0.01, "momentum": 0.9},
}
DETECTOR = {
    "data.percent": 50,
    "batches": {"labeled": 1, "unlabeled": 1},
    "model.unlabeled": {"start_step": 0, "teacher_start_step": 0},
    "model.pseudo_filter.queue_size": 8,
    "model.detector": {
        "backbone": NET,
        "bbox_head": {"feat_channels": 4, "stacked_convs": 1, "norm_groups": 1},
        "test_cfg": {"score_thr": 0.001, "max_per_img": 3},
    },
}
CLASSIFIER = {
    "data.folds": 2,
    "batches.batch_size": 2,
    "model": {"backbone": NET, "head": None},
    "stages.classifier.batches.batch_size": 2,
}


def write_data():
    for number in range(8):
        Path(f"images/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        blocks = np.random.default_rng(number).integers(256, size=(2, 2, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((64, 64), Image.Resampling.NEAREST).save(
            f"images/{'ab'[number % 2]}/{number}.png"
        )
    labels = {
        "images": [
            {"id": n, "file_name": f"images/{'ab'[n % 2]}/{n}.png", "width": 64, "height": 64} for n in range(8)
        ],
        "annotations": [{"id": n, "image_id": n, "category_id": n % 2, "bbox": [8, 8, 30, 30]} for n in range(8)],
        "categories": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}],
    }
    Path("labels.json").write_text(json.dumps(labels))


def write_runs():
    detector = BOTH | DETECTOR | {"data.train": {"labels": "labels.json"}, "model.detector.neck.out_channels": 4}
    for folder, name, root, settings in (
        ("detector", "demo", ".", detector),
        ("classifier", "cassava_ce_tiny", "images", BOTH | CLASSIFIER),
    ):
        train(load_recipe(name, data_root=root, work_dir=folder, max_iters=2, image_size=64, cfg_options=settings))
        for path in Path(folder).iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name in ("report.html", "step_1.pth", ".lock"):
                path.unlink()
        Path(folder, "last_checkpoint").write_text(f"{folder}/step_2.pth")


def outputs():
    """What the stored files compute. A later release must compute the same."""
    found = mmconsistent.predict(mmconsistent.load("detector", threshold=0), "images/a/0.png")[0]
    classified = mmconsistent.predict("classifier", "images/a/0.png")[0]
    backbone = TimmBackbone(**mmconsistent.backbones.backbone_settings("backbone.safetensors"), strides=None)
    backbone.init_weights()
    features = backbone.eval()(torch.linspace(-2, 2, 3072).view(1, 3, 32, 32))[0]
    arrays = {
        "boxes": found.boxes,
        "scores": found.scores,
        "probabilities": classified.scores,
        "features": features.detach(),
    }
    return {name: array.flatten().tolist() for name, array in arrays.items()}


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data()
        write_runs()
        mmconsistent.export("classifier", "backbone", "backbone.safetensors")
        main(["split", "labels.json", "--percent", "50", "--fold", "1", "--out", "split"])
        Path("expected.json").write_text(json.dumps(outputs()))
        with tarfile.open(out, "x:xz") as archive:
            archive.add(".", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False))
