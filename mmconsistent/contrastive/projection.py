"""The small networks between an encoder and a contrastive loss. They are dropped after pre-training."""

from itertools import pairwise

from torch import nn

from mmconsistent.engine.checks import check_count


class Projector(nn.Sequential):
    """Linear layers with ReLU between them.

    Args:
        width, hidden, layers: The output's width, the others', and their number.
        batch_norm: Batch norm instead of biases between the layers, as in MoCo v3.
        final_norm: A last batch norm, without scale and shift.
        final_relu: A last ReLU, as in the cassava recipe. It keeps all cosines at or above 0.
    """

    def __init__(
        self,
        in_width: int,
        width: int = 128,
        hidden: int = 512,
        layers: int = 2,
        batch_norm: bool = False,
        final_norm: bool = False,
        final_relu: bool = False,
    ) -> None:
        for name, value in {"width": width, "hidden": hidden, "layers": layers}.items():
            check_count(f"The projector's {name}", value)
        modules: list[nn.Module] = []
        for before, after in pairwise([in_width, *[hidden] * (layers - 1), width]):
            if modules:
                modules += [nn.BatchNorm1d(before), nn.ReLU()] if batch_norm else [nn.ReLU()]
            modules.append(nn.Linear(before, after, bias=not batch_norm))
        if final_norm:
            modules.append(nn.BatchNorm1d(width, affine=False))
        if final_relu:
            modules.append(nn.ReLU())
        super().__init__(*modules)
        self.width = width
