"""The folders that a user gives to ``fit``: checking them, and naming them in a config."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.dist import is_main_process

from mmconsistent.data.checks import check_path, write_contact_sheet
from mmconsistent.data.data_root import each
from mmconsistent.data.formats import Paths, choose_source, has_split, images_if_needed
from mmconsistent.data.formats.files import absolute
from mmconsistent.data.formats.source import Task
from mmconsistent.data.images import StrPath
from mmconsistent.errors import UserError

PATH_SETTINGS = ("root", "train", "train_images", "val", "val_images", "unlabeled")


class FitData(NamedTuple):
    """All paths are absolute."""

    task: Task
    labeled: list[Path]
    images: Path | None = None
    val: Sequence[Path] = ()
    unlabeled: Sequence[Path] = ()
    missing_labels: str = "auto"
    root: Path | None = None

    @classmethod
    def below(
        cls,
        root: StrPath | None,
        task: Task,
        labeled: Paths,
        images: StrPath | None,
        val: Paths | None,
        unlabeled: Paths | None,
        missing_labels: str,
    ) -> "FitData":
        sets, folders, val_sets, pools = (
            list(dict.fromkeys(absolute(Path(root or "", path)) for path in each(paths)))
            for paths in (labeled, images, val, unlabeled)
        )
        if not sets:
            raise UserError("There are no labels to train on: the list of labelled sets is empty.")
        folder = folders[0] if folders else None
        return cls(task, sets, folder, val_sets, pools, missing_labels, absolute(root) if root else None)

    @property
    def paths(self) -> list[Path]:
        return [*self.labeled, *self.val, *self.unlabeled, *([self.images] if self.images else [])]

    def check(self, work_dir: Path) -> None:
        """Say what the data holds, and refuse it if it has errors."""
        result = check_path(
            self.labeled,
            self.images,
            self.val or None,
            self.unlabeled or None,
            missing_labels=self.missing_labels,
            task=self.task,
        )
        if result.is_detection != (self.task == "detection"):
            other = "detection" if result.is_detection else "classification"
            raise UserError(f"{self.labeled[0]} holds no {self.task} labels. Use `fit {other}`.")
        print(result.summary(), flush=True)
        sheet = work_dir / "contact-sheet.jpg"
        if is_main_process() and write_contact_sheet(result, sheet):
            print(f"Contact sheet: {sheet}", flush=True)
        if result.errors:
            raise UserError("The data has errors, listed above, so nothing was trained.")

    def settings(self) -> dict[str, Any]:
        """For the config's ``data``. Every path is relative to ``root``, so that --data-root replaces them all."""
        root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in self.paths]))
        root = self.root if self.root and root.is_relative_to(self.root) else root

        def named(**settings: Sequence[Path] | Path | None) -> dict[str, Any]:
            lists = {key: [os.path.relpath(path, root) for path in each(paths)] for key, paths in settings.items()}
            return {key: names[0] if len(names) == 1 else names for key, names in lists.items() if names}

        if self.task == "classification":
            paths = named(train=self.labeled, train_images=self.images, val=self.val, val_images=self._val_images())
            return {"root": str(root), **paths, **named(unlabeled=self.unlabeled)}
        sources = {
            "train": named(labels=self.labeled, images=self.images),
            "val": self.val and named(labels=self.val, images=self._val_images()) | {"split": self._val_split()},
            "unlabeled": named(images=self.unlabeled),
        }
        return {"root": str(root), "missing_labels": self.missing_labels} | {k: v for k, v in sources.items() if v}

    def _val_split(self) -> str | None:
        return "val" if has_split(self.val, "val", self.task) else None

    def _val_images(self) -> Path | None:
        """As in ``check``: the validation images lie in their own usual place, or else with the training images."""
        sources = (
            choose_source(path, "val" if has_split(path, "val", self.task) else None, self.task) for path in self.val
        )
        return self.images if self.images and any(images_if_needed(source, self.images) for source in sources) else None
