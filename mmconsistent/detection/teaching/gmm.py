"""Per-class score thresholds from a two-component Gaussian mixture, fitted to all classes at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mmconsistent.engine.transfers import upload
from mmconsistent.errors import UserError

MIN_SCORES = 4
# scikit-learn's defaults, with which the published results were made.
_TOLERANCE = 1e-3
_MAX_ROUNDS = 100
_VARIANCE_FLOOR = 1e-6


class Mixture(NamedTuple):
    """Each (C, 2, 1). Component 0 started at the lowest score and component 1 at the highest."""

    weights: Tensor
    means: Tensor
    variances: Tensor

    def log_joint(self, scores: Tensor) -> Tensor:
        """(C, 2, Q) ln(weight × density) of (C, 1, Q) scores."""
        constant = self.weights.log() - 0.5 * (2 * math.pi * self.variances).log()
        return torch.addcdiv(constant, (scores - self.means).square(), self.variances, value=-0.5)


@torch.no_grad()
def gmm_thresholds(queues: Tensor, *, policy: str = "high") -> Tensor:
    """The threshold of each class, (C,), from its recent scores, (C, Q), in which 0 marks an empty slot.

    A score is positive if the upper component explains it better. The policy "high" takes the positive score at
    which the mixture is densest, and "middle" the lowest positive score. With fewer than four scores, or no
    positive one, the threshold is 0.

    The fit runs on the CPU: it is hundreds of very small operations, with a test after each round.
    """
    if policy not in ("high", "middle"):
        raise UserError(f"The GMM policy is 'high' or 'middle', not '{policy}'.")
    device, queues = queues.device, queues.cpu()
    filled = queues > 0
    lower, upper = fit_mixtures(queues).log_joint(queues.double()[:, None]).unbind(1)
    positive = filled & (upper > lower) & (filled.sum(1, keepdim=True) >= MIN_SCORES)
    merit = torch.logaddexp(lower, upper) if policy == "high" else -queues
    chosen = merit.masked_fill(~positive, -math.inf).argmax(1, keepdim=True)
    return upload(queues.gather(1, chosen)[:, 0] * positive.any(1), device)


def fit_mixtures(queues: Tensor) -> Mixture:
    """EM in float64, from unit variances.

    Each class stops at its own round. That is part of the method: many stop before their components have separated,
    and running on would raise their thresholds.
    """
    scores = queues.double()[:, None]  # (C, 1, Q)
    filled = (scores > 0).double()
    counts = filled.sum(2, keepdim=True)
    highest = scores.amax(2, keepdim=True)
    means = torch.cat([torch.where(scores > 0, scores, highest).amin(2, keepdim=True), highest], 1)
    fitted = Mixture(torch.full_like(means, 0.5), means, torch.ones_like(means))

    running = (counts.flatten() >= MIN_SCORES).nonzero()[:, 0]
    scores, filled, counts = scores[running], filled[running], counts[running]
    mixture = Mixture(*(values[running] for values in fitted))
    previous = torch.full_like(counts, -math.inf)
    for round_number in range(1, _MAX_ROUNDS + 1):
        if len(running) == 0:
            break
        log_joint = mixture.log_joint(scores)
        log_density = torch.logaddexp(log_joint[:, :1], log_joint[:, 1:])
        mixture = _maximise(scores, (log_joint - log_density).exp_().mul_(filled))
        likelihood = (log_density * filled).sum(2, keepdim=True) / counts
        going_on = ((likelihood - previous).abs() >= _TOLERANCE).flatten() & (round_number < _MAX_ROUNDS)
        previous = likelihood
        if not going_on.all():
            for result, values in zip(fitted, mixture, strict=True):
                result[running] = values
            kept = going_on.nonzero()[:, 0]
            running, scores, filled, counts, previous = (x[kept] for x in (running, scores, filled, counts, previous))
            mixture = Mixture(*(values[kept] for values in mixture))
    return fitted


def _maximise(scores: Tensor, responsibilities: Tensor) -> Mixture:
    mass = responsibilities.sum(2, keepdim=True) + 10 * torch.finfo(torch.float64).eps
    means = (responsibilities * scores).sum(2, keepdim=True) / mass
    variances = (responsibilities * (scores - means).square()).sum(2, keepdim=True) / mass + _VARIANCE_FLOOR
    return Mixture(mass / mass.sum(1, keepdim=True), means, variances)
