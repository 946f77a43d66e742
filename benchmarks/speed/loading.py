"""Decoding and augmenting at the recipe's full sizes, on one core."""

from argparse import Namespace
from itertools import count

from benchmarks.speed.stock import stock_loader
from benchmarks.speed.timing import in_turn, one_thread
from mmconsistent.engine.registry import BATCHES, DATA, build
from mmconsistent.recipes import load_recipe

BATCHES_A_ROUND = 24  # of 1 + 4 images


@one_thread()
def measure(args: Namespace) -> dict:
    recipe = load_recipe("consistent_teacher_coco10", data_root=args.coco)
    source, steps = build(BATCHES, recipe.batches, data=build(DATA, recipe.data), seed=0), count()
    stock = iter(stock_loader(recipe, workers=0))

    def load_ours() -> None:
        for _ in range(BATCHES_A_ROUND):
            source.load(next(steps), 0, source.micro_batches)

    def load_stock() -> None:
        for _ in range(BATCHES_A_ROUND):
            next(stock)

    return in_turn(load_ours, load_stock, 3) | {"images": 5 * BATCHES_A_ROUND}
