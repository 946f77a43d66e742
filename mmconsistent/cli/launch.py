"""torchrun, without its own traceback when a rank has already said what went wrong. The shell launchers call it."""

import logging
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

# One node takes any free port on loopback, so that several jobs can share it.
ON_ONE_NODE = ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1")


def main() -> int:
    arguments = sys.argv[1:] if "--master-addr" in sys.argv else [*ON_ONE_NODE, *sys.argv[1:]]
    logging.disable(logging.ERROR)  # in this process only; the ranks log as usual
    try:
        run.run(run.parse_args(arguments))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(
                f"error: rank {rank} was ended by {failure.signal_name()}. SIGKILL often means too little memory.",
                file=sys.stderr,
            )
        return max(1, failure.exitcode)
    except SignalException as error:
        return 128 + error.sigval
    return 0


if __name__ == "__main__":
    sys.exit(main())
