"""A detector that trains, with its moving average."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from mmconsistent.detection.detectors.base import Weights
from mmconsistent.detection.detectors.kinds import build_detector

MAIN = "main"  # the name by which stages know ``model.detector``


class Learner:
    def __init__(self, settings: Mapping[str, Any], classes: Sequence[str]) -> None:
        self.student = build_detector(settings, classes)
        self.average = self.student.twin()
        self._trainable = [parameter for parameter in self.student.network.parameters() if parameter.requires_grad]

    def networks(self) -> dict[str, nn.Module]:
        """Under their names in a checkpoint."""
        return {"student": self.student.network, "teacher": self.average.network}

    def start(self, earlier: Weights | None = None) -> None:
        if earlier is None:
            self.student.init_weights()
        else:
            self.student.take_weights(earlier)
        self.average.network.load_state_dict(self.student.network.state_dict())

    def set_trainable(self, trainable: bool) -> None:
        for parameter in self._trainable:
            parameter.requires_grad_(trainable)
