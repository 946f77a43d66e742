"""The same as ``mmconsistent test``."""

import sys

from mmconsistent.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
