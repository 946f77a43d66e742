"""Our configs under MMDetection's own tools/train.py and tools/test.py."""

import json
from collections.abc import Callable
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.runner import Runner

from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.distributed import join_job
from mmconsistent.engine.interfaces import TrainableModel
from mmconsistent.engine.scoring import adopt_trained_settings, score_checkpoint
from mmconsistent.errors import UserError


class TrainOrTest:
    """Both scripts build a runner in the same way, but one that only tests must not claim a run folder."""

    def __init__(self, config: Config, make_runner: Callable[[Config], Runner]) -> None:
        self.config, self.make_runner = config, make_runner

    def train(self) -> TrainableModel:
        return self.make_runner(self.config).train()

    @property
    def test_evaluator(self) -> None:
        raise UserError("--out is not supported here. `mmconsistent predict` writes predictions.")

    def test(self) -> dict[str, Any]:
        join_job(self.config.get("launcher", "none"))
        checkpoint = load_checkpoint(self.config.load_from)
        adopt_trained_settings(self.config, checkpoint)
        scores = score_checkpoint(self.config, checkpoint)
        if is_main_process():
            print(json.dumps(scores, indent=2, ensure_ascii=False))
        return scores
