"""Taking a trained model out of the toolkit."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mmconsistent.data.images import StrPath
from mmconsistent.data.writers import refuse_existing
from mmconsistent.engine.opening import check_named, open_model
from mmconsistent.errors import UserError, suggest
from mmconsistent.workflows.inputs import list_images

if TYPE_CHECKING:
    from mmconsistent.engine.checkpoint import Checkpoint

FORMATS = ("onnx", "openvino", "detector", "backbone")
_SUFFIXES = {"onnx": ".onnx", "openvino": ".xml", "backbone": ".safetensors"}  # a detector's is its library's
_FOR_A_RUNTIME = ("onnx", "openvino")


def export(
    model: StrPath,
    format: str,
    out: StrPath,
    *,
    int8: StrPath | None = None,
    data: StrPath | None = None,
    images: StrPath | None = None,
) -> str:
    """Write a run's model, a checkpoint or another library's detector in a format. Returns what the command prints.

    Args:
        int8: A folder of images, on which an int8 network is calibrated.
        data, images: The labelled set on which the file is compared with the original, as in ``test``. By default,
            some of the run's validation images.
    """
    out = Path(out)
    _check_request(model, format, out, int8, data, images)
    calibration = () if int8 is None else list_images(Path(int8))
    checkpoint = open_model(str(model))

    from mmconsistent.backbones.files import export_backbone  # these need torch, and the refusals above do not
    from mmconsistent.backbones.seen_labels import fold_of_run
    from mmconsistent.engine.checkpoint import restore_model
    from mmconsistent.engine.tasks import find_task

    task = find_task(checkpoint.meta.task)
    if format != "backbone" and ("onnx" if format in _FOR_A_RUNTIME else format) not in task.exports():
        raise UserError(f"{model} is a {task.name} model, which has no format '{format}'.")
    out.parent.mkdir(parents=True, exist_ok=True)
    if format in _FOR_A_RUNTIME:
        return _for_a_runtime(checkpoint, out, calibration, data, images)
    if format == "backbone":
        export_backbone(restore_model(checkpoint), out, fold_of_run(checkpoint))
        return f"Wrote {out}. Pass it to --backbone."
    return task.exports()[format](checkpoint, out)


def _check_request(
    model: StrPath, format: str, out: Path, int8: StrPath | None, data: StrPath | None, images: StrPath | None
) -> None:
    if format not in FORMATS:
        raise UserError(f"There is no format '{format}'. {suggest(format, FORMATS)}")
    if out.suffix != (suffix := _SUFFIXES.get(format, out.suffix)):
        raise UserError(f"The {format} format is written to a {suffix} file, not to '{out.name}'.")
    if format not in _FOR_A_RUNTIME and (int8 or data):
        raise UserError("--int8 and --data go with the formats onnx and openvino.")
    if images and not data:
        raise UserError("--images names the images of --data. To calibrate on a folder, use --int8 DIR.")
    if data and not Path(data).exists():
        raise UserError(f"{data}: no such file or folder.")
    check_named(model)
    refuse_existing(out)
    if format == "openvino":
        from mmconsistent.inference.openvino_runtime import import_openvino

        refuse_existing(out.with_suffix(".bin"))
        import_openvino()


def _for_a_runtime(
    checkpoint: "Checkpoint", out: Path, calibration: Sequence[str], data: StrPath | None, images: StrPath | None
) -> str:
    from mmconsistent.engine.tasks import find_task
    from mmconsistent.inference.exported import exported_predictor, open_runtime
    from mmconsistent.workflows.converting import write_converted
    from mmconsistent.workflows.export_comparison import compare, comparison_set

    task = find_task(checkpoint.meta.task)
    original, write_onnx = task.predictor([checkpoint], None, False, None), task.exports()["onnx"]
    labelled = comparison_set(checkpoint, original, data, images)
    if calibration or out.suffix == ".xml":
        done = write_converted(lambda file: write_onnx(checkpoint, file), out, calibration)
    else:
        done = write_onnx(checkpoint, out)
    runtime = open_runtime(out)
    rows = {"Original (PyTorch)": original, f"{out.name} ({runtime.name}, CPU)": exported_predictor(runtime)}
    return f"{done}\n{compare(rows, labelled)}"
