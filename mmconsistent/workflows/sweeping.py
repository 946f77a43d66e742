"""Training detection configs over labelled percentages and folds, to fill a table."""

import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmconsistent.engine.config import changed_settings, check_top_level, config_text, plain_settings, read_config
from mmconsistent.errors import UserError
from mmconsistent.recipes import load_recipe
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.reports.table import write_tables
from mmconsistent.workflows.time_budget import measure_cost

_HARMLESS_CHANGES = ("data.root", "train_cfg.workers", "train_cfg.log_interval", "train_cfg.checkpoint_interval")


@dataclass(frozen=True)
class Job:
    row: str
    recipe: Config

    @property
    def folder(self) -> Path:
        return Path(self.recipe.work_dir)

    @property
    def score(self) -> float | None:
        return read_metrics(self.folder).get("mAP")

    def command(self, ranks: int) -> list[str]:
        """Writes the job's config beside its run folder, and returns the command that trains or resumes it."""
        config = self.folder.with_name(f"{self.folder.name}.py")
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(config_text(plain_settings(self.recipe)), encoding="utf-8")
        launcher = ["-m", "mmconsistent.cli.launch", "--nproc-per-node", str(ranks)] if ranks > 1 else []
        return [
            sys.executable,
            *launcher,
            "-m",
            "mmconsistent",
            "train",
            str(config),
            "--work-dir",
            str(self.folder),
            "--resume",
        ]


class Sweep:
    """Every config × backbone × percentage × fold. ``options`` are those of ``load_recipe``."""

    def __init__(
        self,
        configs: Sequence[str],
        percents: Sequence[float],
        folds: Sequence[int],
        work_dir: str | Path,
        backbones: Sequence[str] = (),
        ranks: int = 1,
        cfg_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.folder, self.ranks, self.jobs = Path(work_dir).absolute(), ranks, []
        backbone_option = options.pop("backbone", None)
        swaps = backbones or [backbone_option]
        for config, backbone, percent, fold in product(configs, swaps, percents, folds):
            row = Path(config).stem + (f"+{Path(backbone).name}" if backbones else "")
            folder = self.folder / row / f"percent{percent:g}_fold{fold}".replace(".", "p")
            split = {**(cfg_options or {}), "data.percent": percent, "data.fold": fold}
            recipe = load_recipe(config, backbone=backbone, work_dir=folder, cfg_options=split, **options)
            check_top_level(recipe)
            if recipe.data.type != "DetectionData":
                raise UserError(f"A sweep takes detection configs, which {config} is not.")
            self.jobs.append(Job(row, recipe))
        if len({job.folder for job in self.jobs}) < len(self.jobs):
            raise UserError("Two configs or backbones have the same file name, or a percentage or fold is given twice.")
        for job in self.jobs:
            _refuse_other_settings(job)

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs if job.score is None]

    def estimate(self) -> str:
        """Times each row on one device here, and assumes that ranks share the work evenly."""
        jobs = self.unfinished
        costs = {row: measure_cost(job.recipe) for row, job in {job.row: job for job in jobs}.items()}
        hours = (
            sum(costs[job.row].fixed + costs[job.row].per_step * job.recipe.train_cfg.max_iters for job in jobs) / 3600
        )
        return (
            f"{len(jobs)} of {len(self.jobs)} runs are unfinished. From their start they take about "
            f"{hours:.2f} hours on one device, or {hours / self.ranks:.2f} hours on {self.ranks}."
        )

    def run(self) -> None:
        """Each run is a process of its own. The table is rewritten after each, and a failure stops the sweep."""
        for job in self.unfinished:
            print(f"Training {job.folder}", flush=True)
            with subprocess.Popen(job.command(self.ranks)) as process:
                try:
                    process.wait()
                except KeyboardInterrupt:
                    process.wait()  # the run got Ctrl-C too, and is saving
                    raise
            if process.returncode:
                raise UserError(f"{job.folder} stopped early. The same command continues from there.")
            self.write_tables()

    def write_slurm_array(self) -> Path:
        commands = [shlex.join(job.command(self.ranks)) for job in self.unfinished]
        if not commands:
            raise UserError("Every run has finished. Ask for --only table.")
        lines = [
            "#!/bin/bash",
            f"#SBATCH --array=0-{len(commands) - 1} --nodes=1 --ntasks=1 --requeue",
            f"#SBATCH --gres=gpu:{self.ranks} --cpus-per-task={5 * self.ranks}",
            f"cd {shlex.quote(str(Path.cwd()))}",
            'case "$SLURM_ARRAY_TASK_ID" in',
            *(f"{number}) exec {command} ;;" for number, command in enumerate(commands)),
            "esac",
        ]
        script = self.folder / "sweep.sbatch"
        script.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return script

    def write_tables(self) -> str:
        table: dict[str, dict[float, dict[int, float | None]]] = {}
        for job in self.jobs:
            table.setdefault(job.row, {}).setdefault(job.recipe.data.percent, {})[job.recipe.data.fold] = job.score
        self.folder.mkdir(parents=True, exist_ok=True)
        return write_tables(table, self.folder)


def _refuse_other_settings(job: Job) -> None:
    if (job.folder / "config.py").exists():
        changes = changed_settings(plain_settings(read_config(job.folder / "config.py")), plain_settings(job.recipe))
        if changes := [change for change in changes if change.name not in _HARMLESS_CHANGES]:
            raise UserError(
                f"{job.folder} was run with other settings ({'; '.join(map(str, changes))}), so it cannot join this "
                "table. Repeat its options, or choose another --work-dir."
            )
