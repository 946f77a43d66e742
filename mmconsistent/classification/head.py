"""The layers from features to logits."""

from torch import Tensor, nn

from mmconsistent.engine.checks import check_choice, check_count, check_range
from mmconsistent.engine.idle_settings import check_idle

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU}


class _Standardise(nn.BatchNorm1d):
    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            return super().forward(features)
        assert self.running_mean is not None and self.running_var is not None
        # Written out, since batch norm without a scale does not export to ONNX.
        return (features - self.running_mean) / (self.running_var + self.eps).sqrt()


class ClassifierHead(nn.Module):
    """Dropout → batch norm → linear, activation, dropout → linear. The defaults leave only the last layer.

    ``standardise`` is batch norm without a scale and a shift, and a last layer that starts at zero. Under weight decay,
    that is a logistic regression.
    """

    def __init__(
        self,
        width: int,
        class_count: int,
        input_dropout: float = 0.0,
        batch_norm: bool = False,
        hidden: int | None = None,
        activation: str = "relu",
        hidden_dropout: float = 0.0,
        standardise: bool = False,
    ) -> None:
        super().__init__()
        check_choice("head.activation", activation, _ACTIVATIONS)
        check_range("head.input_dropout", input_dropout, 0, 0.99)
        check_range("head.hidden_dropout", hidden_dropout, 0, 0.99)
        if standardise:
            check_idle("in a head with `standardise`", batch_norm=(batch_norm, False))
        norm = (
            _Standardise(width, affine=False) if standardise else nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        )
        self.body = nn.Sequential(nn.Dropout(input_dropout), norm)
        if hidden is not None:
            check_count("head.hidden", hidden)
            self.body.extend([nn.Linear(width, hidden), _ACTIVATIONS[activation](), nn.Dropout(hidden_dropout)])
        else:
            check_idle(
                "in a head without `hidden`", activation=(activation, "relu"), hidden_dropout=(hidden_dropout, 0)
            )
        self.output = nn.Linear(hidden or width, class_count)
        for parameter in self.output.parameters() if standardise else ():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.body(features))
