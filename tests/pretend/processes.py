"""Running functions on the pretend device.

The processes come from the fork server. A fork of pytest's own would wait for ever on the scorer's threads.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests.faults.commands import FORKS, PATIENCE
from tests.pretend.device import install


class PretendRanks:
    """``ranks(function, *arguments)`` calls it on every rank, and returns rank 0's result."""

    def __init__(self, count):
        self.count, self._processes, self._pipes = count, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def __call__(self, function, *arguments):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = {}
        while len(results) < self.count:
            if not (ready := wait(self._pipes, PATIENCE)):
                self.__exit__()
                raise TimeoutError(f"{function.__name__} hung")
            for pipe in ready:
                results[pipe], failure = pipe.recv()
                if failure:
                    if self.count > 1:  # the others may be waiting for that rank
                        self.__exit__()
                    raise RuntimeError(failure)
        return results[self._pipes[0]]

    def _start(self):
        self._meeting = tempfile.TemporaryDirectory()
        for rank in range(self.count):
            own_end, far_end = multiprocessing.Pipe()
            arguments = far_end, rank, self.count, self._meeting.name
            self._processes.append(FORKS.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(own_end)
            far_end.close()


def _serve(pipe, rank, count, meeting):
    gc.freeze()  # or each collection would go through the parent's objects, and so copy them
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    if count > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", f"file://{meeting}/ranks", timedelta(minutes=5), count, rank)
    install()
    while multiprocessing.parent_process().sentinel not in wait([pipe, multiprocessing.parent_process().sentinel]):
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except Exception:  # as text, since it may hold the device's tensors
            pipe.send((None, traceback.format_exc()))
