"""Whether a run that a sweep's folder already holds is the experiment that the command describes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmconsistent.data.once import doing_once
from mmconsistent.data.split_history import SplitHistory
from mmconsistent.data.stored_split import StoredSplit, rows_of
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.config import changed_settings, plain_settings, read_config
from mmconsistent.engine.earlier_run import training_data
from mmconsistent.engine.registry import DATA, build
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_metrics

_HARMLESS_CHANGES = ("data.root", "train_cfg.workers", "train_cfg.log_interval", "train_cfg.checkpoint_interval")


@doing_once()
def refuse_other_experiments(recipes: Sequence[Config]) -> None:
    """Each recipe's ``work_dir`` may be empty, or hold that recipe's run, finished or not."""
    unchecked: dict[str, tuple[Path, list[int]]] = {}  # by root: a run, and its validation set
    for recipe in recipes:
        folder = Path(recipe.work_dir)
        if not (folder / "config.py").exists():
            continue
        stored, now = StoredSplit.load(folder), plain_settings(recipe)
        then = plain_settings(read_config(folder / "config.py"))
        changes = changed_settings(then if stored else _in_todays_terms(then, now), now)
        if changes := [change for change in changes if change.name not in _HARMLESS_CHANGES]:
            raise _refusal(folder, f"with other settings ({'; '.join(map(str, changes))})", "Repeat its options")
        root = now["data"]["root"]
        if then["data"]["root"] != root or Path(root).exists():
            if not _has_same_data(recipe, stored):
                raise _refusal(folder, f"on other images or labels than {root} holds now", "Give it that data")
        elif stored:  # the table is made away from the data, so the runs can only be compared with each other
            other, val = unchecked.setdefault(root, (folder, _checksums(stored.labelled["val"])))
            if val != _checksums(stored.labelled["val"]):
                raise _refusal(folder, f"with other validation images or labels than {other}", "Leave one out")


def _has_same_data(recipe: Config, stored: StoredSplit | None) -> bool:
    """Whether a new run would get the split that the folder's run has."""
    if stored is None:
        folder = RunFolder(recipe.work_dir)
        hashes = read_metrics(folder.path).get("split_hash")
        earlier = [hashes] if hashes else [load_checkpoint(path).meta.split_hash for path in folder.checkpoints()[:1]]
        as_format_1 = build(DATA, recipe.data)
        as_format_1.follow(SplitHistory(is_format_1=True))
        return not earlier or as_format_1.split_hash() in earlier or training_data(recipe).split_hash() in earlier
    data: Any = training_data(recipe)
    parts = {"labeled": data.splitter.labeled, "val": data.splitter.val}
    return (
        data.split_hash() == stored.split_hash  # names and labels; the rest tells pictures of the same name apart
        and all(_checksums(rows_of(part)) == _checksums(stored.labelled[name]) for name, part in parts.items())
        and (not len(stored.trained.scored) or stored.trained.scored_are_among(data.val.paths))
    )


def _in_todays_terms(then: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Runs with checkpoints of format 1 gave the teacher's decay to its hook."""
    for hook in then.get("custom_hooks", []):
        if hook.get("type") == "EMATeacherHook" and "decay" in hook and hook not in now.get("custom_hooks", []):
            then["model"]["ema_decay"] = hook.pop("decay")
    return then


def _checksums(rows: Sequence[tuple[str, int]]) -> list[int]:
    return [checksum for _, checksum in rows]


def _refusal(folder: Path, how: str, way_out: str) -> UserError:
    return UserError(f"{folder} was run {how}, so it cannot join this table. {way_out}, or choose another --work-dir.")
