"""Accuracy over fixed episodes of the validation and test classes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from mmengine.dist import get_dist_info
from PIL import Image
from scipy import stats
from torch import Tensor

from mmconsistent.data.drawing import contact_sheet
from mmconsistent.data.samplers import keyed_rng, share_of
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.distributed import current_device, gather_lists
from mmconsistent.engine.interfaces import Evaluation, Evaluator
from mmconsistent.engine.registry import EVALUATORS
from mmconsistent.errors import UserError
from mmconsistent.openworld.fewshot.data import FewShotData
from mmconsistent.openworld.fewshot.defence import ATTACKS, harmonic_mean
from mmconsistent.openworld.fewshot.episodes import Episode, EpisodeSampler
from mmconsistent.openworld.fewshot.learner import FewShotLearner
from mmconsistent.openworld.fewshot.methods.prototypes import nearest_mean_scores
from mmconsistent.openworld.samples import Squares

EPISODES_AT_ONCE = 40  # their images are described together; a small part's only once
IMAGES_AT_ONCE = 64


def mean_and_interval(accuracies: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% interval by Student's t."""
    return float(np.mean(accuracies)), float(stats.t.ppf(0.975, len(accuracies) - 1) * stats.sem(accuracies))


@EVALUATORS.register_module()
class EpisodeEvaluator(Evaluator):
    """``accuracy`` is on test episodes with the first of ``shots``. Validation episodes pick best.pth.

    The episodes depend on the data alone, so all models meet the same ones, on any number of ranks.

    Args:
        epsilons: Also score FGSM and PGD perturbations of the queries at each of these, on ``attacked_episodes``
            test episodes with the first of ``shots``. FGSM's validation F₁ at the last one then picks best.pth.
    """

    def __init__(
        self,
        data: FewShotData,
        ways: int = 5,
        shots: Sequence[int] = (5, 1),
        queries: int = 15,
        episodes: int = 3000,
        val_episodes: int = 600,
        epsilons: Sequence[float] = (),
        attacked_episodes: int = 600,
    ) -> None:
        for name, count in {
            "episodes": episodes,
            "val_episodes": val_episodes,
            "attacked_episodes": attacked_episodes,
        }.items():
            check_count(f"evaluator.{name}", count, 2)
        if not shots:
            raise UserError("evaluator.shots needs at least one number.")
        self.main_score = "val_f1" if epsilons else "val_accuracy"
        self.squares = {part: Squares(data.parts[part], data.image_size) for part in ("val", "test")}
        self.epsilons, self.attacked_episodes = epsilons, attacked_episodes

        def draw(part: str, shots: int, count: int) -> list[Episode]:
            sampler = EpisodeSampler(data.parts[part], ways, shots, queries, part)
            return [sampler.draw(keyed_rng(0, part, shots, number)) for number in range(count)]

        self.val = draw("val", shots[0], val_episodes)
        self.tests = {count: draw("test", count, episodes) for count in shots}

    def evaluate(self, model: FewShotLearner) -> Evaluation:
        main_tests = next(iter(self.tests.values()))
        val = self._accuracies(model, "val", self.val, [("fgsm", epsilon) for epsilon in self.epsilons[-1:]])
        scores, table = {"val_accuracy": float(np.mean(val["clean"]))}, {}
        for shots, episodes in self.tests.items():
            results = self._accuracies(model, "test", episodes, [])
            table[f"{shots}-shot"] = _row(results["clean"])
            table[f"{shots}-shot, nearest class mean"] = _row(results["nearest mean"])
        if self.epsilons:
            scores["val_f1"] = _mean_f1(val["clean"], val[f"FGSM at {self.epsilons[-1]:g}"])
            attacks = [(attack, epsilon) for attack in ATTACKS for epsilon in self.epsilons]
            results = self._accuracies(model, "test", main_tests[: self.attacked_episodes], attacks)
            clean, _ = results.pop("clean"), results.pop("nearest mean")
            table |= {name: _row(values) | {"F1": _mean_f1(clean, values)} for name, values in results.items()}
        main = next(iter(table.values()))
        # Test results are details, so that no log or curve invites tuning on them.
        details = {"accuracy": main["accuracy"], "interval": main["95% interval"], "tables": {"Test episodes": table}}
        return Evaluation(scores, details)

    def figures(self, model: FewShotLearner) -> dict[str, Image.Image]:
        squares, episode = self.squares["test"], next(iter(self.tests.values()))[0]
        samples, shown = squares.samples, episode.queries[:18]
        names = [samples.classes[label] for label in samples.labels[episode.support[:, 0]]]
        support = self._describe(model, squares, episode.support.flatten()).unflatten(0, episode.support.shape)
        answers = model.method(self._describe(model, squares, shown), support).argmax(1).tolist()
        captions = [
            f"label: {names[label]}\nanswer: {names[answer]}"
            for label, answer in zip(episode.labels, answers, strict=False)
        ]
        return {"Queries of a test episode": contact_sheet([squares.pixels(i) for i in shown], captions, cell=160)}

    def _accuracies(
        self, model: FewShotLearner, part: str, episodes: list[Episode], attacks: list[tuple[str, float]]
    ) -> dict[str, list[float]]:
        """Each episode's accuracy, under each condition."""
        squares, rows = self.squares[part], []
        starts = range(0, len(episodes), EPISODES_AT_ONCE)
        used: np.ndarray = np.zeros(0)
        for start in (starts[number] for number in share_of(len(starts), *get_dist_info())):
            group = episodes[start : start + EPISODES_AT_ONCE]
            if len(used) < len(squares.samples):
                drawn = np.array([[*episode.support.flat, *episode.queries] for episode in group])
                used = np.arange(len(squares.samples)) if len(squares.samples) <= drawn.size else np.unique(drawn)
                descriptors = self._describe(model, squares, used)
            for number, episode in enumerate(group, start):
                support, queries = (descriptors[torch.from_numpy(used.searchsorted(own))] for own in episode[:2])
                labels = torch.from_numpy(episode.labels).to(queries.device)
                logits = {
                    "clean": model.method(queries, support),
                    "nearest mean": nearest_mean_scores(queries, support.unbind()),
                }
                for attack, epsilon in attacks:
                    pixels, generator = (
                        squares.stack(episode.queries).to(queries.device),
                        torch.Generator().manual_seed(number),
                    )
                    attacked = model.attacked(pixels, support, labels, attack, epsilon, generator)
                    logits[f"{attack.upper()} at {epsilon:g}"] = model.method(model(attacked), support)
                rows.append(
                    {name: (values.argmax(1) == labels).double().mean().item() for name, values in logits.items()}
                )
        results = defaultdict(list)
        for row in gather_lists(rows):
            for name, accuracy in row.items():
                results[name].append(accuracy)
        return results

    def _describe(self, model: FewShotLearner, squares: Squares, positions: np.ndarray) -> Tensor:
        groups = np.array_split(positions, -(-len(positions) // IMAGES_AT_ONCE))
        return torch.cat([model(squares.stack(group).to(current_device())) for group in groups])


def _row(accuracies: list[float]) -> dict[str, float]:
    mean, interval = mean_and_interval(accuracies)
    return {"accuracy": mean, "95% interval": interval, "episodes": len(accuracies)}


def _mean_f1(clean: list[float], attacked: list[float]) -> float:
    return float(np.mean([harmonic_mean(*pair) for pair in zip(clean, attacked, strict=True)]))
