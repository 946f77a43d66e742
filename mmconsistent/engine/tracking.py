"""The config's ``vis_backends``: where the logged values go, beside the run folder's own history.

A config names MMEngine's back end. Three of them get a subclass from here, so that a resumed run continues its curves.
"""

import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import VISBACKENDS
from mmengine.visualization import BaseVisBackend, MLflowVisBackend, TensorboardVisBackend, WandbVisBackend
from torch.utils.tensorboard import SummaryWriter

from mmconsistent.data.outputs import write_text
from mmconsistent.engine.config import config_text
from mmconsistent.engine.registry import adapted, call_with_settings, find_registered
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import METRICS_FILE

DEFAULT_BACKENDS = ("TensorboardVisBackend",)
_MAX_MLFLOW_NAME = 250


class Resumable:
    ID_FILE: str  # in the run folder
    _save_dir: str
    run_folder: Path
    first_step = 0  # the steps that were done before this start

    def earlier_id(self) -> str | None:
        """The name that the service knows this run by, if it is resumed."""
        file = self.run_folder / self.ID_FILE
        return file.read_text() if self.first_step and file.exists() else None

    def keep_id(self, run_id: str) -> None:
        write_text(self.run_folder / self.ID_FILE, run_id)


class ResumableTensorboard(Resumable, TensorboardVisBackend):
    def _init_env(self) -> None:
        self._tensorboard = SummaryWriter(self._save_dir, purge_step=self.first_step + 1)

    def add_config(self, config: Config, **kwargs: Any) -> None:
        self.experiment.add_text("config", f"```\n{config_text(config.to_dict())}```", self.first_step)


class ResumableMLflow(Resumable, MLflowVisBackend):
    """Without a ``tracking_uri`` or ``MLFLOW_TRACKING_URI``, the store is a folder in the run's."""

    ID_FILE = ".mlflow_id"
    _tracking_uri: str | None

    def _init_env(self) -> None:
        import mlflow

        self._tracking_uri = self._tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        store = self._tracking_uri or f"file://{self._save_dir}"
        if store.startswith("file:") or "://" not in store:
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # MLflow 3 asks for it, and skinny has no other
        self._is_new = True
        if run_id := self.earlier_id():
            mlflow.set_tracking_uri(store)
            with suppress(mlflow.MlflowException):  # another store does not know it, and gets a new run
                mlflow.set_experiment(experiment_id=mlflow.get_run(run_id).info.experiment_id)
                mlflow.start_run(run_id)
                self._is_new = False
        super()._init_env()
        self.keep_id((mlflow.active_run() or mlflow.start_run(run_name=self.run_folder.name)).info.run_id)

    def add_config(self, config: Config, **kwargs: Any) -> None:
        mlflow, settings = self.experiment, config.to_dict()
        if self._is_new:  # MLflow refuses to change a parameter
            tracked = {key: settings[key] for key in self._tracked_config_keys or settings}
            mlflow.log_params({_mlflow_name(key): value for key, value in self._flatten(tracked).items()})
        mlflow.log_text(config_text(settings), "config.py")

    def add_scalars(self, scalar_dict: dict, step: int = 0, file_path: str | None = None, **kwargs: Any) -> None:
        super().add_scalars({_mlflow_name(name): value for name, value in scalar_dict.items()}, step)

    def close(self) -> None:
        """Uploads the files at the top of the run folder. The stock back end would also upload its own store."""
        if not self._env_initialized or not self._mlflow.active_run():
            return
        suffixes = self._artifact_suffix
        try:
            for path in self.run_folder.iterdir():
                if path.is_file() and path.name.endswith(suffixes if isinstance(suffixes, str) else tuple(suffixes)):
                    self._mlflow.log_artifact(str(path))
        finally:
            self._mlflow.end_run("FINISHED" if (self.run_folder / METRICS_FILE).exists() else "KILLED")


class ResumableWandb(Resumable, WandbVisBackend):
    """Values carry their step, which the stock back end drops, and no source files are uploaded unless named."""

    ID_FILE = ".wandb_id"
    _init_kwargs: dict[str, Any] | None

    def _init_env(self) -> None:
        own = {"id": self.earlier_id() or uuid.uuid4().hex, "name": self.run_folder.name, "resume": "allow"}
        self._init_kwargs = own | dict(self._init_kwargs or {})
        super()._init_env()
        self._wandb.define_metric("*", step_metric="step")
        self.keep_id(self._init_kwargs["id"])

    def add_config(self, config: Config, **kwargs: Any) -> None:
        self.experiment.config.update(config.to_dict(), allow_val_change=True)
        if self._log_code_name is not None:
            self._wandb.run.log_code(name=self._log_code_name)

    def add_scalars(self, scalar_dict: dict, step: int = 0, file_path: str | None = None, **kwargs: Any) -> None:
        super().add_scalars({**scalar_dict, "step": step})

    def close(self) -> None:
        if self._env_initialized:
            self._wandb.finish()


_ADAPTERS: dict[type, type] = {
    TensorboardVisBackend: ResumableTensorboard,
    MLflowVisBackend: ResumableMLflow,
    WandbVisBackend: ResumableWandb,
}


def build_backends(configs: Any, run_folder: Path, first_step: int) -> list[BaseVisBackend]:
    """From one back end or a list, each a name or a dict. They write nothing until they are first used."""
    backends: list[BaseVisBackend] = []
    for config in [configs] if isinstance(configs, str | Mapping) else configs or []:
        settings = dict(config) if isinstance(config, Mapping) else {"type": config}
        name = settings.pop("type", None)
        kind = adapted(find_registered(VISBACKENDS, name), _ADAPTERS)
        if any(type(other).__name__ == kind.__name__ for other in backends):
            raise UserError(f"vis_backends names {name} twice.")
        # A relative save_dir lies in the run folder. By default it is "tensorboard", "mlflow" and so on.
        folder = run_folder / settings.get("save_dir", name.removesuffix("VisBackend").lower())
        backend = call_with_settings(kind, settings | {"save_dir": str(folder)}, name)
        if isinstance(backend, Resumable):
            backend.run_folder, backend.first_step = run_folder, first_step
        backends.append(backend)
    return backends


def start_backends(backends: Sequence[BaseVisBackend], settings: Mapping[str, Any], run_folder: Path) -> None:
    for backend in backends:
        try:
            backend.add_config(Config({**settings, "work_dir": str(run_folder)}))
        except Exception as error:  # each service has errors of its own
            raise UserError(f"One of vis_backends cannot start: {error}") from error


def close_backends(backends: Sequence[BaseVisBackend], warn: Callable[[str], None]) -> None:
    for backend in backends:
        try:
            backend.close()
        except Exception as error:
            warn(f"One of vis_backends did not close: {error}")


def _mlflow_name(name: str) -> str:
    """MLflow takes few characters, and reads a name as a path; but a class may be called anything."""
    parts = [re.sub(r"[^\w.\- ]|^\.*$|^\.", "_", part) for part in name.split("/")]
    return "/".join(parts)[:_MAX_MLFLOW_NAME].rstrip("/")
