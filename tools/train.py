"""The same as ``mmconsistent train``."""

import sys

from mmconsistent.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
