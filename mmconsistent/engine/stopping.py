"""Ctrl-C and SIGTERM: the first asks the run to save and stop, and a second ends the process at once."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
ECHO_SECONDS = 1.0  # a scheduler and the launcher may both pass one signal on


class StopRequest:
    def __init__(self) -> None:
        self.asked = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # A handler cannot run while the main thread waits inside a collective, so a thread watches as well.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        previous_descriptor = signal.set_wakeup_fd(writer.fileno())
        previous = {number: signal.signal(number, self._ask) for number in STOP_SIGNALS}
        threading.Thread(target=_exit_on_second_signal, args=(reader,), daemon=True).start()
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(previous_descriptor)
            writer.shutdown(socket.SHUT_WR)
            writer.close()

    def _ask(self, *_: object) -> None:
        self.asked = True


def _exit_on_second_signal(signal_numbers: socket.socket) -> None:
    first = None
    with signal_numbers:
        while received := signal_numbers.recv(1):
            if received[0] not in STOP_SIGNALS:
                continue
            if first is None:
                first = time.monotonic()
            elif time.monotonic() - first > ECHO_SECONDS:
                print("error: Stopped at once. --resume continues from the newest checkpoint.", file=sys.stderr)
                sys.stderr.flush()
                os._exit(128 + received[0])
