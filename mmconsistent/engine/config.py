"""Finding, reading, checking and writing configs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from mmconsistent.errors import UserError, suggest

REQUIRED_KEYS = ("model", "data", "batches", "evaluator", "optim_wrapper", "train_cfg")
OPTIONAL_KEYS = (
    "lr_schedule",
    "stages",
    "custom_hooks",
    "custom_imports",
    "vis_backends",
    "seed",
    "load_from",
    "runner_type",
)
LAUNCH_KEYS = ("work_dir", "resume", "launcher")  # how a run was started, not what it computes
_MMENGINE_EQUIVALENTS = {
    "train_dataloader": "batches",
    "val_dataloader": "data",
    "val_evaluator": "evaluator",
    "param_scheduler": "lr_schedule",
    "default_hooks": "train_cfg",
    "randomness": "seed",
    "visualizer": "vis_backends",
}


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # wheel or checkout
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def read_config(name: str | Path) -> Config:
    """Read a config file, or a shipped config by its name."""
    path = Path(name)
    if not path.is_file():
        shipped = shipped_configs()
        if path.stem not in shipped or path.parent not in (Path(), Path("configs")):
            raise UserError(f"There is no config '{name}'. {suggest(path.stem, shipped)}")
        path = shipped[path.stem]
    try:
        return Config.fromfile(path, lazy_import=False, use_environment_variables=False)
    except (SyntaxError, NameError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from error
    except ImportError as error:
        cause = error.__cause__ and error.__cause__.__context__  # MMEngine wraps it twice
        if not isinstance(cause, ModuleNotFoundError):
            raise
        raise UserError(f"Cannot read the config {path}: {cause}. If it is your own, name it with --import.") from error


def check_top_level(config: Config) -> None:
    """Refuse unknown keys, and sections that disagree. The keys inside each section are checked when it is built."""
    known = REQUIRED_KEYS + OPTIONAL_KEYS + LAUNCH_KEYS
    problems = [f"The config has no '{key}'." for key in REQUIRED_KEYS if key not in config]
    for key in config:
        if key in _MMENGINE_EQUIVALENTS:
            problems.append(f"This runner does not read '{key}'. Set '{_MMENGINE_EQUIVALENTS[key]}' instead.")
        elif key not in known and not key.startswith("_"):
            problems.append(f"'{key}' is not a setting (start a helper variable with _). {suggest(key, known)}")
    if config.get("runner_type", "StepRunner") != "StepRunner":
        problems.append(f"This command runs on StepRunner, so runner_type cannot be '{config.runner_type}'.")
    if problems:
        raise UserError("\n".join(problems))
    check_fixed_size(config.model, config.data.get("image_size"))


def check_fixed_size(model_settings: Mapping[str, Any], size: int | None) -> None:
    fixed_size = model_settings.get("image_size")
    if fixed_size and size and fixed_size != size:
        raise UserError(
            f"This model takes images of {fixed_size} pixels only, but data.image_size is {size}. "
            "For a new model, --image-size sets both."
        )


def plain_settings(config: Config) -> dict[str, Any]:
    """What the run computes, as built-in values."""
    return {key: plain(value) for key, value in config.items() if key not in LAUNCH_KEYS and not key.startswith("_")}


def nested_dicts(value: Any) -> Iterator[Any]:
    """Every dict in a config, outermost first."""
    if isinstance(value, Mapping):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from nested_dicts(item)


class Change(NamedTuple):
    """A setting that differs between two configs. One that is absent counts as None."""

    path: tuple[str | int, ...]
    before: Any
    after: Any

    @property
    def name(self) -> str:
        """As --cfg-options spells it."""
        return ".".join(map(str, self.path))

    def __str__(self) -> str:
        return f"{self.name}: {self.before!r} -> {self.after!r}"


def changed_settings(before: Any, after: Any, path: tuple[str, ...] = ()) -> list[Change]:
    """Each difference between two plain configs."""
    if isinstance(before, dict) and isinstance(after, dict):
        keys = dict.fromkeys([*before, *after])
        return [change for key in keys for change in changed_settings(before.get(key), after.get(key), (*path, key))]
    return [] if before == after else [Change(path, before, after)]


def config_text(settings: Mapping[str, Any]) -> str:
    """A config file that reads back as exactly ``settings``."""
    return "".join(f"{key} = {_literal(value, '')}\n" for key, value in settings.items())


def plain(value: Any) -> Any:
    """A copy in built-in values, which a checkpoint can hold."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UserError(f"Checkpoints store settings and facts as plain values only; got {value!r}.")


def _literal(value: Any, indent: str) -> str:
    if isinstance(value, str):
        return repr(value).replace("{", r"\x7b")  # MMEngine substitutes {{ ... }} anywhere in a config's text
    if isinstance(value, Mapping):
        brackets, items = (
            "{}",
            [f"{_literal(key, '')}: {_literal(item, indent + '    ')}" for key, item in value.items()],
        )
    elif isinstance(value, list | tuple):
        brackets = "()" if isinstance(value, tuple) and len(value) > 1 else "[]"
        items = [_literal(item, indent + "    ") for item in value]
    else:
        return repr(value)
    line = ", ".join(items)
    if len(line) > 80 or "\n" in line:
        line = "\n" + "".join(f"{indent}    {item},\n" for item in items) + indent
    return f"{brackets[0]}{line}{brackets[1]}"
