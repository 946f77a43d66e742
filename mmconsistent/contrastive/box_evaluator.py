"""How well the embeddings keep apart the kinds of boxes in the validation images."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from mmconsistent.classification.embedding_metrics import silhouettes
from mmconsistent.classification.figures import embedding_figure
from mmconsistent.classification.inference import unit_rows
from mmconsistent.contrastive.scenes import SceneData
from mmconsistent.contrastive.windows import Window, WindowCutter, box_kinds, numbered_boxes
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.drawing import contact_sheet, draw_boxes
from mmconsistent.data.samplers import keyed_rng
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.interfaces import Evaluation, Evaluator
from mmconsistent.engine.registry import EVALUATORS

_BATCH = 16
_SHOWN = 12


@EVALUATORS.register_module()
class BoxEvaluator(Evaluator):
    """On a box of each kind in up to ``windows`` windows of ``window`` pixels, always the same ones.

    Validation labels must not pick a backbone, so best.pth is the latest.
    """

    main_score = ""

    def __init__(self, data: SceneData, window: int, windows: int = 256) -> None:
        check_count("evaluator.window", window, 32)
        check_count("evaluator.windows", windows)
        self.data, self.window, self.windows = data, window, windows
        self.kinds = box_kinds(data.classes)

    def evaluate(self, model: Any) -> Evaluation:
        windows, device, rows = self._cut(self.data.val_scenes, self.windows), current_device(), []
        for start in range(0, len(windows), _BATCH):
            batch = windows[start : start + _BATCH]
            images = torch.from_numpy(np.stack([window.pixels for window in batch])).permute(0, 3, 1, 2)
            rows.append(model(images.to(device), numbered_boxes(batch).to(device)).cpu().numpy())
        self._features = unit_rows(np.nan_to_num(np.concatenate(rows)))
        self._labels = np.concatenate([window.labels for window in windows])
        silhouette = silhouettes(self._features, self._labels)
        per_kind = {
            self.kinds[label]: {"silhouette": float(silhouette[self._labels == label].mean())}
            for label in np.unique(self._labels)
        }
        self._silhouette = float(silhouette.mean())
        return Evaluation({"silhouette": self._silhouette}, {"per_class": per_kind})

    def figures(self, model: Any) -> dict[str, Image.Image]:
        layout = embedding_figure(self._features, self._labels, self.kinds, f"silhouette {100 * self._silhouette:.1f}")
        pictures = [
            draw_boxes(pixels, boxes, [self.kinds[label] for label in labels], labels)
            for pixels, boxes, labels in self._cut(self.data.train_scenes, _SHOWN)
        ]
        sheet = contact_sheet(pictures, [""] * len(pictures))
        return ({} if layout is None else {"Validation boxes": layout}) | {"Training windows": sheet}

    def _cut(self, scenes: DetectionSet, count: int) -> list[Window]:
        cutter, rng = WindowCutter(scenes, self.data.cutting, self.window, per_kind=1), keyed_rng(0, "windows")
        return [cutter(row, rng) for row in rng.permutation(np.flatnonzero(~scenes.crowd))[:count]]
