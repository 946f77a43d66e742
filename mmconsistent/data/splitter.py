"""The one way in which a recipe's images are divided into training, validation and unlabelled ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np

from mmconsistent.data import format_1_splits
from mmconsistent.data.duplicates import find_copies
from mmconsistent.data.formats.reading import AS_FORMAT_1
from mmconsistent.data.hold_out import hold_out, near_validation
from mmconsistent.data.images import PathList
from mmconsistent.data.split_history import SplitHistory
from mmconsistent.data.split_notes import SplitNotes
from mmconsistent.data.splits import draw_fold
from mmconsistent.data.stored_split import Labelled, StoredSplit, rows_of
from mmconsistent.data.trained_images import TrainedImages
from mmconsistent.errors import UserError


class Unlabeled(NamedTuple):
    """No labels are kept, so none can reach training."""

    paths: PathList
    sizes: np.ndarray  # (N, 2) width, height; 0 where unknown

    @classmethod
    def of(cls, paths: Sequence[str] = ()) -> "Unlabeled":
        return cls(PathList(paths), np.zeros((len(paths), 2), np.int64))

    def subset(self, mask: np.ndarray) -> "Unlabeled":
        return Unlabeled(self.paths.subset(mask), self.sizes[mask])


@dataclass
class Splitter(Generic[Labelled]):
    """Each part is worked out when it is first used. A resumed run gets the parts that it started with.

    Attributes:
        read_train, read_val: Read labels, given a value of ``missing_labels``. No ``read_val`` holds images out.
        read_unlabeled: Lists images beyond those that lie unlabelled among the training set. None for no such pool.
        folds: As in ``hold_out``.
        percent, fold: As in ``draw_fold``, over the images that are not held out. The rest loses its labels.
        search: Whether to look for copies and neighbours of validation images, and not only for the same paths.
        pick_hard: The positions, among the images that are not held out, of a second set to be scored.
        more_settings: Those behind ``pick_hard``, which a resumed run must not change.
        pick_unlabeled: A mask of the unlabelled images that are worth their cost. None keeps all.
    """

    history: SplitHistory
    read_train: Callable[[str], Labelled]
    read_val: Callable[[str], Labelled] | None
    read_unlabeled: Callable[[], Unlabeled] | None = None
    missing_labels: str = "auto"
    folds: tuple[int, int] | None = None
    percent: float = 100
    fold: int = 1
    search: bool = True
    pick_hard: Callable[[Labelled], np.ndarray] | None = None
    more_settings: dict[str, Any] = field(default_factory=dict)
    pick_unlabeled: Callable[[PathList], np.ndarray] | None = None

    def __post_init__(self) -> None:
        self._old_rules = self.history.is_format_1 and self.history.purpose == "new"
        self._notes = SplitNotes()
        self._not_picked = PathList([])
        if self._old_rules:
            self.missing_labels = AS_FORMAT_1
        if resumed := self.history.resumed:
            resumed.check_settings(self._settings)
            self.missing_labels, self._notes = resumed.missing_labels, SplitNotes(**resumed.notes)

    @cached_property
    def listed(self) -> Labelled:
        """All that the training labels hold."""
        return self.read_train(self.missing_labels)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(resumed.classes) if (resumed := self.history.resumed) else self.listed.classes

    @cached_property
    def val(self) -> Labelled:
        if resumed := self.history.resumed:
            return resumed.restore("val", self.listed if self.read_val is None else self._given_val)
        return self._pool_and_held_out[1] if self.read_val is None else self._unseen(self._given_val)

    @cached_property
    def hard(self) -> Labelled | None:
        if resumed := self.history.resumed:
            hard = resumed.restore("hard", self.listed)
        elif self.pick_hard is None:
            return None
        elif self.history.purpose == "score" and (earlier := self.history.split):
            hard = earlier.find("hard", self.listed)[0]
        else:
            hard = self._pool.subset(self.pick_hard(self._pool))
            if trained := self.history.trained:
                hard = hard.subset(~trained.has_seen(hard.paths, surely=True))
        return hard if len(hard) else None

    @cached_property
    def labeled(self) -> Labelled:
        if resumed := self.history.resumed:
            return resumed.restore("labeled", self.listed)
        labeled = self._pool.subset(self._fold)
        if self.hard is not None:
            labeled = labeled.subset(~_among(labeled.paths, self.hard.paths))
        labeled = labeled.subset(~self._copies("labelled", labeled.paths))
        if self.search and self.read_val and (alike := near_validation(self.val.paths, labeled.paths, ()).sum()):
            self._notes.cautions.append(  # a given split stands, even if it was dealt out of the same videos
                f"Of the given validation images, {alike:,} {'is' if alike == 1 else 'are'} much like a labelled "
                "training image, which flatters the scores."
            )
        return labeled

    @cached_property
    def unlabeled(self) -> Unlabeled:
        if self.read_unlabeled is None:
            return Unlabeled.of()
        loose: Unlabeled = self._loose
        if resumed := self.history.resumed:
            paths = resumed.restore_unlabeled([*self.listed.paths, *loose.paths])
            return Unlabeled(paths, np.array([row[1:] for row in resumed.unlabeled], np.int64).reshape(-1, 2))
        hidden: Labelled = self._pool.subset(np.setdiff1d(np.arange(len(self._pool)), self._fold))
        sizes = getattr(hidden, "sizes", Unlabeled.of(hidden.paths).sizes)
        pool = Unlabeled(PathList([*hidden.paths, *loose.paths]), np.concatenate([sizes, loose.sizes]))
        is_copy = self._copies("unlabelled", pool.paths)
        is_near = np.zeros(len(is_copy), bool)
        if not self._old_rules:  # a fold's hidden images are labelled ones, and the split of those is settled
            is_near[len(hidden) :] = self._neighbours(loose.paths)
        self._leave_out("unlabelled that are much like a validation image", is_near & ~is_copy)
        pool = pool.subset(~is_copy & ~is_near)
        if self.pick_unlabeled is not None:
            picked = self.pick_unlabeled(pool.paths)
            self._leave_out("unlabelled that the teacher has no time for (data.scouting.images)", ~picked)
            pool, self._not_picked = pool.subset(picked), pool.paths.subset(~picked)
        return pool

    @property
    def origin(self) -> str:
        """Where the validation images come from, in brackets; empty if they were given."""
        _ = self.val
        return f" ({self._notes.origin})" if self._notes.origin else ""

    def describe_val(self) -> str:
        return f"{len(set(self.val.paths)):,} validation images{self.origin}.{self.remarks()}"

    def remarks(self, more_left_out: dict[str, int] | None = None) -> str:
        """Sentences on the parts that have been worked out so far."""
        is_resumed = self.history.resumed is not None
        added = max(0, self._count_listed() - self._notes.listed) if is_resumed else 0
        return self._notes.sentences({"added since the run started": added, **(more_left_out or {})})

    @cached_property
    def stored(self) -> StoredSplit:
        parts = {"labeled": self.labeled, "val": self.val} | ({} if self.hard is None else {"hard": self.hard})
        pool: Unlabeled = self.unlabeled
        trained = self.history.trained or TrainedImages()
        if not self.history.resumed:
            self._notes.listed = self._count_listed()
            is_hidden = _among(self.listed.paths, [*pool.paths, *self._not_picked])
            not_hidden: PathList = self.listed.paths.subset(~is_hidden)
            known = list(dict.fromkeys([*self.labeled.paths, *not_hidden, *self.val.paths]))
            trained = trained.extended(
                [*self.labeled.paths, *pool.paths], self.val.paths, self.search or not self.read_val, known
            )
        return StoredSplit(
            classes=self.classes,
            settings=self._settings,
            missing_labels=self.missing_labels,
            notes=vars(self._notes),
            labelled={name: rows_of(part) for name, part in parts.items()},
            unlabeled=list(zip(pool.paths, *pool.sizes.T.tolist(), strict=True)),
            trained=trained,
        )

    @property
    def _settings(self) -> dict[str, Any]:
        folds, fold = self.folds if self.folds and self.read_val is None else (None, self.fold)
        return {"percent": self.percent, "folds": folds, "fold": fold, **self.more_settings}

    @cached_property
    def _given_val(self) -> Labelled:
        assert self.read_val is not None
        return self.read_val(self.missing_labels)

    @cached_property
    def _loose(self) -> Unlabeled:
        """The images that never had labels: those among the training set, and then the others."""
        if self.read_unlabeled is None:
            return Unlabeled.of()
        own: Unlabeled = Unlabeled.of(self.listed.unlabeled)
        given: Unlabeled = self.read_unlabeled()
        is_further = ~_among(given.paths, own.paths)
        if (latest := self.history.not_after) < inf:
            is_further &= np.array([Path(path).lstat().st_ctime <= latest for path in given.paths], bool)
        given = given.subset(is_further)
        return Unlabeled(PathList([*own.paths, *given.paths]), np.concatenate([own.sizes, given.sizes]))

    def _count_listed(self) -> int:
        return len({*self.listed.paths, *self._loose.paths, *(self._given_val.paths if self.read_val else ())})

    @property
    def _pool(self) -> Labelled:
        return self._pool_and_held_out[0] if self.read_val is None else self.listed

    @cached_property
    def _fold(self) -> np.ndarray:
        return draw_fold(len(self._pool), self.percent, self.fold) if len(self._pool) else np.zeros(0, np.int64)

    @cached_property
    def _pool_and_held_out(self) -> tuple[Labelled, Labelled]:
        history, listed, trained = self.history, self.listed, self.history.trained
        self._notes.origin = "held out from the labels"
        if history.purpose == "score" and trained is not None:
            val = self._to_score(trained)
            return listed.subset(~_among(listed.paths, val.paths)), val
        if trained is None and history.is_format_1 and history.purpose == "init":
            trained = format_1_splits.probably_trained(listed.paths)
        if history.trained is None and history.purpose in ("init", "score"):
            self._notes.cautions.append("Which images the earlier model was trained on is not known.")
        if history.is_format_1 and history.purpose != "init":
            kept, held_out = format_1_splits.hold_out(listed, self.folds)
        else:
            kept, held_out = hold_out(listed, self.folds, trained)
        if history.trained is not None and history.trained.was_scored(listed.paths.subset(held_out)).any():
            self._check_fold()
            self._notes.origin = "held out from the labels, and from the earlier model's training"
        self._notes.left_out["labelled that border on a validation frame"] = len(listed) - len(kept) - len(held_out)
        return listed.subset(kept), listed.subset(held_out)

    def _to_score(self, trained: TrainedImages) -> Labelled:
        """The model's own validation images if they are all here, and otherwise all that it was not trained on."""
        earlier = self.history.split
        as_then = self.listed if earlier is None else self.read_train(earlier.missing_labels)
        if trained.scored_are_among(as_then.paths):
            self._check_fold()
            self._notes.origin = "those that the model's run held out"
            return as_then.subset(trained.was_scored(as_then.paths))
        self._notes.origin = "all the labelled images that the model was not trained on"
        return self._unseen(self.listed)

    def _check_fold(self) -> None:
        then, now = (self.history.split or StoredSplit()).settings, self._settings
        if then.get("folds") and now["folds"] and (then["folds"], then["fold"]) != (now["folds"], now["fold"]):
            raise UserError(
                f"The model was trained on all but fold {then['fold']} of {then['folds']}, so no other fold can "
                f"validate it. Set data.fold={then['fold']} and data.folds={then['folds']}."
            )

    def _unseen(self, val: Labelled) -> Labelled:
        # Scoring on a given validation set must not need the training files, which recovering a split would.
        is_slow = self.history.purpose == "score" and self.read_val is not None and self.history.stored is None
        if (trained := self.history.in_checkpoint if is_slow else self.history.trained) is None:
            return val
        is_seen = trained.has_seen(val.paths, surely=True)
        if len(val) and is_seen.all():
            raise UserError(
                f"The model was trained on all {len(val)} of these images, so they cannot validate it. Give labelled "
                "images that it has not seen."
            )
        self._leave_out("images that cannot validate the model, as it was trained on them", is_seen)
        return val.subset(~is_seen)

    def _copies(self, pool: str, paths: PathList) -> np.ndarray:
        scored = PathList([*self.val.paths, *(hard.paths if (hard := self.hard) else ())])
        is_copy = _among(paths, scored)
        if self.search and len(paths):
            is_copy |= (format_1_splits.find_copies if self._old_rules else find_copies)(paths, scored)
        self._leave_out(f"{pool} that are validation images or their copies", is_copy)
        return is_copy

    def _neighbours(self, paths: PathList) -> np.ndarray:
        """(N,) bool: unlabelled images that belong with the validation images."""
        if self.read_val is None:
            theirs = self.listed.paths.subset(~_among(self.listed.paths, self._pool.paths))  # the border's too
        else:
            theirs = self._given_val.unlabeled
        if not self.search or not len(paths):
            return _among(paths, theirs)
        return _among(paths, theirs) | near_validation(paths, self.val.paths, self.labeled.paths)

    def _leave_out(self, reason: str, mask: np.ndarray) -> None:
        self._notes.left_out[reason] = int(mask.sum())


def _among(paths: Sequence[str], others: Sequence[str]) -> np.ndarray:
    known = set(others)
    return np.array([path in known for path in paths], bool)
