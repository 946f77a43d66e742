"""Export a model to ONNX or OpenVINO, in its own library's format, or as a backbone file."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, or another library's detector")
    parser.add_argument("--format", required=True, choices=("onnx", "openvino", "detector", "backbone"))
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help="a new .onnx, .xml, .pth or .safetensors file"
    )
    parser.add_argument("--int8", metavar="DIR", help="onnx and openvino: quantise, calibrating on these images")
    parser.add_argument(
        "--data", metavar="PATH", help="labels on which to compare it with the original (default: the run's own)"
    )
    parser.add_argument("--images", metavar="DIR", help="the images of --data (default: the usual places)")


def run(args: argparse.Namespace) -> int:
    from mmconsistent.workflows.exporting import export

    print(export(args.model, args.format, args.out, int8=args.int8, data=args.data, images=args.images))
    return 0
