"""Giving a second run the first steps of another, where it would compute them alike."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.hooks import Hook

from mmconsistent.engine.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from mmconsistent.engine.config import plain_settings
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.stages import Stage, plan_stages
from mmconsistent.reports.run_files import HISTORY_FILE


def have_same_steps(first: list[Stage], second: list[Stage]) -> bool:
    return [(stage.name, stage.steps) for stage in first] == [(stage.name, stage.steps) for stage in second]


class HeadStart(Hook):
    """After the last step that two runs share, it fills the second one's folder as if that had come so far itself.

    Args:
        follower: The second run's recipe, for the same data and seed.
        steps_alike: Gives the step up to which both recipes train alike, if they have the same stages.
    """

    priority = "LOWEST"  # after the moving average has moved, and the step is in the history

    def __init__(self, follower: Config, steps_alike: Callable[[StepRunner], int]) -> None:
        self.follower, self.folder, self._steps_alike = follower, RunFolder(follower.work_dir), steps_alike
        self.stages: list[Stage] = []  # the follower's; this and the next are known once training has begun
        self.shared_steps = 0

    def recipe(self) -> Config:
        """The follower's, set to go on from the head start if there is one."""
        if not self._has_begun:
            self.follower.resume = "latest"
        return self.follower

    def before_train(self, runner: StepRunner) -> None:
        loop = runner.train_loop
        self.stages = plan_stages(self.follower, runner.data, runner.seed, loop.settings.max_iters)
        # Another hook may keep state that no checkpoint holds, or that names the first run's files.
        hooks = {hook["type"] for hook in self.follower.get("custom_hooks") or []}
        is_alike = have_same_steps(loop.stages, self.stages) and hooks <= {"EMATeacherHook"}
        self.shared_steps = self._steps_alike(runner) if is_alike else 0
        self._forget_after(runner.iter)

    def after_train_iter(self, runner: StepRunner, **_: Any) -> None:
        if runner.iter + 1 == self.shared_steps:
            self._hand_over(runner)

    @property
    def _has_begun(self) -> bool:
        return (self.folder.path / "config.py").exists()

    @master_only
    def _forget_after(self, step: int) -> None:
        """The first run is about to take those steps again, perhaps with other settings."""
        given = self.folder.checkpoints()
        if not self._has_begun and not (given and load_checkpoint(given[0]).meta.step <= step):
            for path in (*given, self.folder.best):
                path.unlink(missing_ok=True)

    @master_only
    def _hand_over(self, runner: StepRunner) -> None:
        if self._has_begun or self.folder.checkpoints():
            return
        self.folder.path.mkdir(exist_ok=True)
        self.folder.write_text(HISTORY_FILE, (runner.folder.path / HISTORY_FILE).read_text(encoding="utf-8"))
        if runner.folder.best.exists():
            save_checkpoint(self.folder.best, self._as_the_followers(runner.folder.best))
        with tempfile.TemporaryDirectory(dir=self.folder.path, prefix=".") as scratch:
            runner.save_checkpoint(scratch, "now.pth")
            self.folder.save_step(self._as_the_followers(Path(scratch, "now.pth")), keep=1)
        runner.logger.info(f"The run in {self.folder.path.name}/ shares these {self.shared_steps} steps.")

    def _as_the_followers(self, path: Path) -> Checkpoint:
        checkpoint, global_batch = load_checkpoint(path), max(stage.source.global_batch for stage in self.stages)
        meta = replace(checkpoint.meta, config=plain_settings(self.follower), global_batch=global_batch)
        return replace(checkpoint, meta=meta)
