"""Export a model as ONNX, as a plain MMDetection detector, or as a backbone file."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder or a checkpoint")
    parser.add_argument("--format", required=True, choices=("onnx", "detector", "backbone"))
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help="a new .onnx, .pth or .safetensors file"
    )


def run(args: argparse.Namespace) -> int:
    from mmconsistent.workflows.exporting import export

    print(export(args.model, args.format, args.out))
    return 0
