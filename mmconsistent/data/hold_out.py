"""Choosing validation images among labelled ones, so that training sees nothing that is nearly the same."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import dijkstra

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.duplicates import find_copies
from mmconsistent.data.likeness import Pictures, find_links, graph_of, groups_of
from mmconsistent.data.once import once
from mmconsistent.data.splits import stratified_fold
from mmconsistent.data.trained_images import TrainedImages
from mmconsistent.errors import UserError

SHARE = 0.2
# A group with a larger share of the images is taken apart. Scenes stay whole only if there are four or more.
_LARGEST_SCENE, _LARGEST_GROUP = 0.26, 0.4
_STRETCHES, _SHORTEST_VIDEO = 5, 10
_REACH = 20  # links from a validation frame; so far, its part of a video is kept out of the unlabelled pool


@once
def hold_out(
    labelled: DetectionSet | ClassificationSet,
    folds: tuple[int, int] | None = None,
    trained: TrainedImages | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted training and validation positions. Like images stay on one side, and every class stays in training.

    Where a video has to be cut, the frames that border on the validation stretch are in neither part.

    Args:
        folds: A count of stratified folds, and the one to hold out. None holds out about a fifth.
        trained: What an earlier model has seen. That stays out of validation, and its validation images stay in.
    """
    groups = _Groups(labelled)
    is_seen, in_val = np.zeros((2, len(labelled)), bool)
    if trained is not None:
        is_seen = trained.has_seen(labelled.paths, surely=False)
        in_val = trained.was_scored(labelled.paths) & ~is_seen
    if folds is not None and not is_seen.any():
        in_val = np.isin(np.arange(len(labelled)), stratified_fold(labelled.labels, *folds, groups=groups.ids)[1])
    else:
        in_val = groups.draw(SHARE if folds is None else 1 / folds[0], in_val, is_seen)
    in_training = ~in_val & ~groups.border(in_val)
    if (~in_training & ~in_val).any():  # where a video stands still, frames far from the cut are copies too
        in_training[in_training] = ~find_copies(labelled.paths.subset(in_training), labelled.paths.subset(in_val))
    if not groups.shows[in_val].nnz or len(set(groups.shows[in_training].indices)) < len(set(groups.shows.indices)):
        raise UserError(_why_not(len(labelled), len(np.unique(groups.ids)), int(is_seen.sum())))
    return np.flatnonzero(in_training), np.flatnonzero(in_val)


@once
def near_validation(paths: Sequence[str], val: Sequence[str], training: Sequence[str]) -> np.ndarray:
    """(N,) bool: the image is like a validation image, or follows on from one rather than from a training image."""
    pictures = Pictures.of([*paths, *val, *training])
    own, val_nodes, training_nodes = np.split(pictures.of_path, np.cumsum([len(paths), len(val)]))
    graph = graph_of(find_links(pictures, compare_closely=False).alike, len(pictures.paths))
    to_val, to_training = (_hops(graph, nodes, _REACH) for nodes in (val_nodes, training_nodes))
    return ((to_val <= 1) | (to_val <= to_training.clip(max=_REACH)))[own]


class _Groups:
    """The samples of a set in groups that may be held out, each as a whole."""

    def __init__(self, labelled: DetectionSet | ClassificationSet) -> None:
        self.shows = classes_shown(labelled)
        self.pictures = pictures = Pictures.of(labelled.paths)
        links, count = find_links(pictures, compare_closely=True), len(pictures.paths)
        self.graph = graph_of(links.alike, count)
        self.ids = groups_of(np.concatenate(links), count)[pictures.of_path]
        for pairs, largest in ((np.concatenate(links[:2]), _LARGEST_SCENE), (links.alike, _LARGEST_GROUP)):
            self._refine(self._too_large(largest), groups_of(pairs, count)[pictures.of_path])
        # The files' content decides the order of the draw, so that renaming or adding files changes little.
        self.ranks = pictures.thumbnails["digest"][pictures.of_path] / 2.0**64
        self._cut_videos()

    def draw(self, share: float, in_val: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
        """(N,) bool: ``in_val``, and groups without a seen image until each class has one and ``share`` is reached."""
        is_free = ~is_seen & ~in_val & ~self.border(is_seen)
        in_val = in_val | (is_free & np.isin(self.ids, self.ids[in_val]))
        ranks = np.full(self.ids.max(initial=0) + 1, np.inf)
        np.minimum.at(ranks, self.ids, self.ranks)
        closed = self.ids[is_seen | in_val]
        order = np.argsort(ranks, kind="stable")
        order = order[~np.isin(order, closed)]
        sizes, counts = np.bincount(self.ids, is_free)[order], self._class_counts(is_free)[order]
        totals, held = self.shows.sum(axis=0), self.shows[in_val].sum(axis=0)
        is_taken, taken = np.zeros(len(order), bool), int(in_val.sum())

        def take(row: int, room: float) -> bool:
            nonlocal taken
            span = slice(*counts.indptr[row : row + 2])
            labels, more = counts.indices[span], counts.data[span]
            if is_taken[row] or (taken and sizes[row] > room) or (2 * (held[labels] + more) > totals[labels]).any():
                return False
            is_taken[row], held[labels], taken = True, held[labels] + more, taken + sizes[row]
            return True

        rows_of = counts.tocsc()
        for label in np.argsort(totals, kind="stable"):  # the rarest class has the least choice
            for row in np.sort(rows_of.indices[slice(*rows_of.indptr[label : label + 2])]):
                if held[label] or take(row, len(self.ids) / 2 - taken):
                    break
        for row in range(len(order)):
            if (missing := share * len(self.ids) - taken) < 0.5:
                break
            take(row, 2 * missing)  # as long as that ends nearer to the aim
        return in_val | (is_free & np.isin(self.ids, order[is_taken]))

    def border(self, chosen: np.ndarray) -> np.ndarray:
        """(N,) bool: the other samples that are like a chosen one."""
        return (_hops(self.graph, self.pictures.of_path[chosen], 1) <= 1)[self.pictures.of_path] & ~chosen

    def _class_counts(self, counted: np.ndarray) -> csr_array:
        """(G, C) how many counted samples of each group show each class."""
        shape = self.ids.max(initial=0) + 1, len(self.ids)
        return coo_array((counted.astype(np.int64), (self.ids, np.arange(len(self.ids)))), shape).tocsr() @ self.shows

    def _too_large(self, largest: float) -> np.ndarray:
        """(N,) bool: the sample's group is above this share, or holds a class of which nothing can be held out."""
        counts, totals = self._class_counts(np.ones(len(self.ids), bool)).tocoo(), self.shows.sum(axis=0)
        is_large = np.bincount(self.ids) > largest * len(self.ids)
        owns_class = 2 * counts.data > totals[counts.col]
        is_stuck = is_large[counts.row] | np.isin(counts.row, counts.row[owns_class])
        is_unscored = (totals >= _SHORTEST_VIDEO) & ~np.isin(np.arange(len(totals)), counts.col[~is_stuck])
        is_large[counts.row[is_unscored[counts.col]]] = True
        return is_large[self.ids]

    def _refine(self, where: np.ndarray, finer: np.ndarray) -> None:
        self.ids = np.unique(np.where(where, -1 - finer, self.ids), return_inverse=True)[1]

    def _cut_videos(self) -> None:
        """Cuts each group that is still too large into stretches, from one of its ends to the other."""
        nodes = self.pictures.of_path
        lengths = np.bincount(self.ids[np.unique(nodes, return_index=True)[1]])
        is_cut = self._too_large(_LARGEST_GROUP) & (lengths[self.ids] >= _SHORTEST_VIDEO)
        members = np.unique(nodes[is_cut])
        videos = np.zeros(len(self.pictures.paths), np.int64)
        videos[nodes] = self.ids
        for _ in range(2):  # the frame that is farthest from any frame is at an end
            firsts = np.unique(videos[members], return_index=True)[1]
            hops = _hops(self.graph, members[firsts], np.inf)[members]
            members = members[np.lexsort((members, -hops, videos[members]))]
        places = np.arange(len(members)) - np.searchsorted(videos[members], videos[members])
        stretches = np.zeros_like(videos)
        stretches[members] = _STRETCHES * places // lengths[videos[members]]
        self.ranks[is_cut] += np.where(stretches[nodes[is_cut]] == 0, -1, 1)  # an end has one border, not two
        self._refine(is_cut, _STRETCHES * self.ids + stretches[nodes])


def _hops(graph: csr_array, starts: np.ndarray, limit: float) -> np.ndarray:
    """The links from the nearest start to each picture; infinite beyond the limit."""
    if not len(starts):
        return np.full(graph.shape[0], np.inf)
    return dijkstra(graph, indices=np.unique(starts), unweighted=True, min_only=True, limit=limit)


def classes_shown(labelled: DetectionSet | ClassificationSet) -> csr_array:
    """(N, C) 1 where the sample shows the class."""
    if isinstance(labelled, DetectionSet):
        objects = labelled.without_empty_boxes()
        cells = objects.owners[~objects.crowd], objects.labels[~objects.crowd]
    else:
        cells = np.arange(len(labelled)), labelled.labels
    counts = coo_array((np.ones(len(cells[0]), np.int64), cells), (len(labelled), len(labelled.classes))).tocsr()
    return counts.sign()


def _why_not(images: int, groups: int, seen: int) -> str:
    start = f"None of the {images} labelled images can be held out for validation"
    if seen:
        return (
            f"{start}: the earlier model was trained on {seen} of them or their like, and the rest are too few. Give "
            "its validation images too, or label new photos, or give a validation set."
        )
    if groups < images:
        return (
            f"{start}: they are frames, copies or versions of too few scenes, so a score on some would only repeat "
            "the training on the others. Label images of other scenes, or give a validation set."
        )
    return (
        f"{start}: that needs an example, and training one of every class. Label more images or give a validation set."
    )
