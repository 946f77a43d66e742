"""What can be said about features without any label."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from mmconsistent.classification.figures import embedding_figure
from mmconsistent.classification.inference import encode_images, unit_rows
from mmconsistent.contrastive.collapse import spread, used_dimensions
from mmconsistent.contrastive.unlabeled import UnlabeledData
from mmconsistent.data.drawing import contact_sheet
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.interfaces import Evaluation, Evaluator
from mmconsistent.engine.registry import EVALUATORS

_CELL = 192
_SHOWN = 5  # images in each row and column of the sheet


@EVALUATORS.register_module()
class UnlabeledEvaluator(Evaluator):
    """The spread and the used dimensions of the encoder's features, on a fixed sample of the training images.

    They show a collapse, but do not rank models, so best.pth is the latest.
    """

    main_score = ""

    def __init__(self, data: UnlabeledData, images: int = 1000) -> None:
        check_count("evaluator.images", images, 2)
        self.data = data
        self.sample = np.random.RandomState(0).permutation(len(data.paths))[:images]

    def evaluate(self, model: Any) -> Evaluation:
        self._features = unit_rows(encode_images(model.encoder, self._read, len(self.sample), self.data.image_size))
        rows = torch.from_numpy(self._features)
        self._measures = {"spread": spread(rows).item(), "dimensions": used_dimensions(rows).item()}
        return Evaluation({"spread": self._measures["spread"]}, {"embedding": self._measures})

    def figures(self, model: Any) -> dict[str, Image.Image]:
        caption = f"spread {self._measures['spread']:.3f},  used dimensions {self._measures['dimensions']:.1f}"
        layout = embedding_figure(self._features, np.zeros(len(self._features), int), ["images"], caption)
        return ({} if layout is None else {"Features": layout}) | {"Nearest neighbours": self._neighbours()}

    def _neighbours(self) -> Image.Image:
        count = min(_SHOWN, len(self._features))
        cosines = self._features[:count] @ self._features.T
        images, captions = [], []
        for row in cosines:
            for place, position in enumerate(np.argsort(-row, kind="stable")[:count]):
                images.append(self._read(position, _CELL))
                captions.append(f"cosine {row[position]:.2f}" if place else "query")
        return contact_sheet(images, captions, cell=_CELL)

    def _read(self, position: int, min_long_side: int) -> np.ndarray:
        return self.data.read(self.sample[position], min_long_side, problems=[])
