"""Plots of a classifier's results. matplotlib and t-SNE are imported only when one is drawn."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from mmconsistent.reports.pictures import as_picture, new_figure, plot_label

MAX_POINTS = 2000  # t-SNE takes about ten seconds for these


def tsne_maps(features: np.ndarray, runs: int = 2) -> tuple[list[np.ndarray], int, float]:
    """Maps (N, 2) from different random starts, the number of PCA components before them, and the variance kept."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    count, width = features.shape
    pca = PCA(min(50, count - 1, width), random_state=0)
    reduced = pca.fit_transform(features)
    settings = {"perplexity": min(30, (count - 1) / 3), "learning_rate": 200, "max_iter": 1000, "init": "random"}
    maps = [TSNE(**settings, random_state=run).fit_transform(reduced) for run in range(runs)]
    return maps, pca.n_components_, float(pca.explained_variance_ratio_.sum())


def embedding_figure(
    features: np.ndarray, labels: np.ndarray, classes: Sequence[str], caption: str
) -> Image.Image | None:
    """Two t-SNE runs side by side: only what both show is in the features. None if there is nothing to lay out."""
    from matplotlib import colormaps

    shown = np.sort(np.random.RandomState(0).permutation(len(features))[:MAX_POINTS])
    features, labels = features[shown], labels[shown]
    if len(features) < 4 or np.ptp(features, axis=0).max() < 1e-7:
        return None
    maps, components, variance = tsne_maps(features)
    figure = new_figure(11, 5.6)
    colours = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    for run, (axes, points) in enumerate(zip(figure.subplots(1, len(maps)), maps, strict=True), start=1):
        groups = [
            axes.scatter(*points[labels == label].T, s=14, color=colours(label % colours.N), linewidths=0, alpha=0.8)
            for label in np.unique(labels)
        ]
        axes.set(title=f"t-SNE, run {run}", xticks=[], yticks=[])
    if 1 < len(groups) <= 20:
        figure.legend(groups, [plot_label(classes[label]) for label in np.unique(labels)], loc="outside right center")
    figure.supxlabel(f"{caption}\nPCA to {components} dimensions kept {variance:.0%} of the variance.", fontsize=10)
    return as_picture(figure)
