"""torchrun, without its own traceback when a rank has already said what went wrong. The shell launchers call it."""

import logging
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> int:
    logging.disable(logging.ERROR)  # in this process only; the ranks log as usual
    try:
        run.run(run.parse_args(sys.argv[1:]))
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
