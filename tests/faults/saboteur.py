"""A hook that causes one fault. Test configs name it in `custom_imports`, as a user's config would name a plug-in."""

import io
import math
import os
import resource
import signal
import threading
import time
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@HOOKS.register_module()
class Saboteur(Hook):
    """Calls its method named `fault` before each of `steps`, on one rank."""

    def __init__(self, fault, steps, rank=0, **settings):
        self.fault, self.steps, self.rank, self.settings = getattr(self, fault), steps, rank, settings

    def before_train_iter(self, runner, batch_idx, data_batch):
        if batch_idx in self.steps and runner.rank == self.rank:
            self.fault(runner, data_batch[0], **self.settings)

    def kill(self, runner, batch, after_seconds=0.0):
        threading.Timer(after_seconds, die).start()  # the process cannot exit before it has fired

    def kill_while_saving(self, runner, batch, share):
        save = torch.save

        def save_part(content, file):
            save(content, whole := io.BytesIO())
            file.write(whole.getvalue()[: round(share * whole.tell())])
            file.flush()
            die()

        torch.save = save_part

    def send(self, runner, batch, number, to_launcher=False):
        os.kill(os.getppid() if to_launcher else os.getpid(), number)
        while not runner.stop_request.asked:
            time.sleep(0.01)

    def fill_disk(self, runner, batch):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    def poison(self, runner, batch):
        def spoil_once(module, inputs):
            hook.remove()
            return inputs[0] * math.nan

        backbone = runner.model.student.backbone if "sup" in batch else runner.model.encoder.backbone
        hook = backbone.register_forward_pre_hook(spoil_once)

    def spoil_files(self, runner, batch, pool, count):
        samples = getattr(runner.data, pool)
        for number, path in enumerate(samples.paths[:count]):
            Path(path).write_bytes(b"not an image") if number % 2 else Path(path).unlink()

    def no_boxes(self, runner, batch):
        batch["sup"] = [view._replace(boxes=view.boxes[:0], labels=view.labels[:0]) for view in batch["sup"]]
        runner.model.teacher.bbox_head.post_processor.score_thr = 1.0

    def bias_teacher(self, runner, batch, biases):
        runner.model.teacher.bbox_head.cls_out.bias.copy_(torch.tensor(biases))
