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

from mmconsistent.data.outputs import write_text
from mmconsistent.engine.config import check_top_level, config_text, plain_settings
from mmconsistent.engine.earlier_run import training_data
from mmconsistent.errors import UserError
from mmconsistent.recipes import load_recipe
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.reports.table import write_tables
from mmconsistent.workflows.forecast import Run, forecast, total_seconds
from mmconsistent.workflows.rehearsal import rehearse
from mmconsistent.workflows.sweep_checks import refuse_other_experiments
from mmconsistent.workflows.watching import duration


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

    def command(self, ranks: int, imports: Sequence[str]) -> list[str]:
        """Writes the job's config beside its run folder, and returns the command that trains or resumes it."""
        config = self.folder.with_name(f"{self.folder.name}.py")
        config.parent.mkdir(parents=True, exist_ok=True)
        write_text(config, config_text(plain_settings(self.recipe)))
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
            *(f"--import={name}" for name in imports),
        ]


class Sweep:
    """Every config × detector × backbone × percentage × fold.

    In a backbone's name, {percent} and {fold} stand for the run's own.
    ``imports`` go to each run's ``--import``, and ``options`` are those of ``load_recipe``.
    """

    def __init__(
        self,
        configs: Sequence[str],
        percents: Sequence[float],
        folds: Sequence[int],
        work_dir: str | Path,
        backbones: Sequence[str] = (),
        ranks: int = 1,
        cfg_options: Mapping[str, Any] | None = None,
        detectors: Sequence[str] = (),
        imports: Sequence[str] = (),
        **options: Any,
    ) -> None:
        self.folder, self.ranks, self.imports, self.jobs = Path(work_dir).absolute(), ranks, imports, []
        all_backbones = [*backbones, *filter(None, [options.pop("backbone", None)])] or [None]
        all_detectors = [*detectors, *filter(None, [options.pop("detector", None)])] or [None]
        for config, detector, backbone, percent, fold in product(
            configs, all_detectors, all_backbones, percents, folds
        ):
            row = Path(config).stem + (f"+{_short_name(detector)}" if detector else "")
            row += f"+{Path(backbone).name}" if backbones and backbone else ""
            folder = self.folder / row / f"percent{percent:g}_fold{fold}".replace(".", "p")
            split = {**(cfg_options or {}), "data.percent": percent, "data.fold": fold}
            own = backbone and str(backbone).replace("{percent}", f"{percent:g}").replace("{fold}", str(fold))
            recipe = load_recipe(config, detector=detector, backbone=own, work_dir=folder, cfg_options=split, **options)
            check_top_level(recipe)
            if recipe.data.type != "DetectionData":
                raise UserError(f"A sweep takes detection configs, which {config} is not.")
            self.jobs.append(Job(row, recipe))
        if len({job.folder for job in self.jobs}) < len(self.jobs):
            raise UserError("Two configs, detectors or backbones have the same file name, or a value is given twice.")
        refuse_other_experiments([job.recipe for job in self.jobs])

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs if job.score is None]

    def estimate(self) -> str:
        """Times each row on one device here, and assumes that ranks share the work evenly."""
        jobs = self.unfinished
        seconds: dict[str, float] = {}
        for row, job in {job.row: job for job in jobs}.items():
            print(f"Timing a few steps of {row}: ", end="", flush=True)
            data = training_data(job.recipe)
            seconds[row] = total_seconds(forecast([Run(job.recipe, costs=rehearse(job.recipe, data))], data))
            print(f"a run takes about {duration(seconds[row])}.", flush=True)
        hours = sum(seconds[job.row] for job in jobs) / 3600
        return (
            f"{len(jobs)} of {len(self.jobs)} runs are unfinished. From their start they take about "
            f"{hours:.2f} hours on one device, or {hours / self.ranks:.2f} hours on {self.ranks}."
        )

    def run(self) -> None:
        """Each run is a process of its own. The table is rewritten after each, and a failure stops the sweep."""
        finished = [job for job in self.jobs if job.score is not None]
        for job in self.unfinished:
            print(f"Training {job.folder}", flush=True)
            with subprocess.Popen(job.command(self.ranks, self.imports)) as process:
                try:
                    process.wait()
                except KeyboardInterrupt:
                    process.wait()  # the run got Ctrl-C too, and is saving
                    raise
            if process.returncode:
                raise UserError(f"{job.folder} stopped early. The same command continues from there.")
            finished.append(job)
            refuse_other_experiments([other.recipe for other in finished[-2:]])  # the data may have changed meanwhile
            self.write_tables()

    def write_slurm_array(self) -> Path:
        commands = [shlex.join(job.command(self.ranks, self.imports)) for job in self.unfinished]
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
        write_text(script, "\n".join(lines) + "\n")
        return script

    def write_tables(self) -> str:
        table: dict[str, dict[float, dict[int, float | None]]] = {}
        for job in self.jobs:
            table.setdefault(job.row, {}).setdefault(job.recipe.data.percent, {})[job.recipe.data.fold] = job.score
        self.folder.mkdir(parents=True, exist_ok=True)
        return write_tables(table, self.folder)


def _short_name(detector: str) -> str:
    """Of a file, a folder or a name on the Hub."""
    return Path(detector.removeprefix("hf:")).name.removesuffix(".py")
