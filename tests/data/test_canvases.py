from itertools import combinations, product

import numpy as np

from mmconsistent.data.canvases import Canvases


def padded_area(needs, sizes):
    return sum(min((w * h for w, h in sizes if w >= need[0] and h >= need[1]), default=np.inf) for need in needs)


def test_the_choice_is_near_the_best_that_trying_all_finds():
    needs = np.random.default_rng(0).integers(1, 160, (60, 2))
    chosen = Canvases(needs, 3).sizes
    best = min(padded_area(needs, sizes) for sizes in combinations(product(range(32, 161, 32), repeat=2), 3))
    assert len(chosen) == 3
    assert padded_area(needs, chosen) <= 1.03 * best


def test_a_need_gets_the_smallest_canvas_that_holds_it():
    canvases = Canvases(np.array([[60, 30], [30, 60], [90, 90], [90, 90]]), 5)
    assert [canvases.holding(np.array(need)) for need in ([33, 1], [33, 33], [97, 5])] == [(64, 32), (96, 96), (97, 5)]
