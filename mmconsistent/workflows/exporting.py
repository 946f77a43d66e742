"""Taking a trained model out of the toolkit."""

from pathlib import Path

from mmconsistent.backbones.files import export_backbone
from mmconsistent.data.images import StrPath
from mmconsistent.data.writers import refuse_existing
from mmconsistent.engine.checkpoint import Checkpoint, restore_model
from mmconsistent.engine.opening import open_model
from mmconsistent.engine.tasks import Export, find_task
from mmconsistent.errors import UserError, suggest


def export(model: StrPath, format: str, out: StrPath) -> str:
    """Write any model that ``load`` opens in one of the formats. Returns a line that says what was done."""
    out, checkpoint = Path(out), open_model(str(model))
    task = find_task(checkpoint.meta.task)
    exports = task.exports() | {"backbone": Export(".safetensors", _export_backbone)}
    if format not in exports:
        raise UserError(f"{model} is a {task.name} model, which has no format '{format}'. {suggest(format, exports)}")
    suffix, write = exports[format]
    if suffix is not None and out.suffix != suffix:
        raise UserError(f"The {format} format is written to a {suffix} file, not to '{out.name}'.")
    refuse_existing(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    return write(checkpoint, out)


def _export_backbone(checkpoint: Checkpoint, out: Path) -> str:
    export_backbone(restore_model(checkpoint), out)
    return f"Wrote {out}. Pass it to --backbone."
