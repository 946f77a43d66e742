"""The `mmconsistent` command in real processes, forked from one that has done the slow imports."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mmconsistent.classification import ClassificationEvaluator
from mmconsistent.cli.main import main
from mmconsistent.detection import DetectionEvaluator
from mmconsistent.engine.config import config_text, plain_settings
from mmconsistent.reports import page

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [__name__, "mmconsistent.contrastive", "mmconsistent.openworld", "mmconsistent.training", "torch._dynamo"]
)
PATIENCE = 300  # seconds, after which a process counts as hung


def _rank(arguments, environment, log):
    gc.freeze()  # a pass of the collector would copy every page that this process shares with its parent
    os.environ.update(environment)
    with Path(log).open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    # Pictures take longer than these runs do.
    page.draw_curves = ClassificationEvaluator.figures = DetectionEvaluator.figures = lambda *_: {}
    sys.exit(main(arguments))


def command(*arguments, ranks=1, codes=None):
    """Runs it on each rank, checks the exit codes, and returns the output. `codes` may be a test of their list."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    with tempfile.NamedTemporaryFile("r") as log:
        processes = [
            FORKS.Process(target=_rank, args=(list(map(str, arguments)), meeting | {"RANK": str(rank)}, log.name))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(PATIENCE)
            ended = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
        output = log.read()
    assert None not in ended, f"hung:\n{output}"
    assert codes(ended) if callable(codes) else ended == (codes or [0] * ranks), f"{ended}:\n{output}"
    # A worker whose rank is killed as it takes a batch has Python's own thread report the broken connection.
    orphaned = output.count("in _serve\n") if -signal.SIGKILL in ended else 0
    assert output.count("Traceback") <= orphaned, output
    return output


@dataclass
class Run:
    """A recipe and a run folder."""

    recipe: object
    folder: Path

    def config(self, fault=None):
        settings = plain_settings(self.recipe)
        if fault:
            settings["custom_imports"]["imports"].append("tests.faults.saboteur")
            settings["custom_hooks"] = [*settings.get("custom_hooks", []), {"type": "Saboteur", **fault}]
        path = self.folder.with_suffix(".py")
        path.write_text(config_text(settings))
        return path

    def train(self, *options, fault=None, **expected):
        return command("train", self.config(fault), "--work-dir", self.folder, *options, **expected)

    def step(self, number):
        return self.folder / f"step_{number}.pth"
