"""Heads on image features scaled to unit length."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class UnitLinear(nn.Linear):
    """A linear head on features scaled to unit length. It starts at zero."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(F.normalize(features, dim=1))


class Head(UnitLinear):
    """A linear head on unit features, whose logits are divided by `temperature`."""

    temperature: Tensor

    def __init__(self, n_features: int, n_classes: int) -> None:
        super().__init__(n_features, n_classes)
        self.register_buffer("temperature", torch.tensor(1.0))

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor, temperature: float = 1.0) -> "Head":
        """Make a head that takes no gradient from `weight`, [classes, features], and `bias`."""
        head = cls(weight.shape[1], len(weight)).requires_grad_(False)
        head.load_state_dict(
            {"weight": weight, "bias": bias, "temperature": torch.tensor(temperature)}
        )
        return head

    def with_temperature(self, temperature: float) -> "Head":
        return self.of(self.weight, self.bias, temperature)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) / self.temperature


class CosineHead(nn.Module):
    """Logits are the cosines between a feature and the rows of `weight`, times `scale`.

    `shift` changes no probability. It makes SigLIP's logits equal to the original model's.
    """

    scale: Tensor
    not_saved = ("_shift",)

    def __init__(self, n_features: int, n_classes: int, shift: float = 0.0) -> None:
        super().__init__()
        self._shift = shift
        self.weight = nn.Parameter(F.normalize(torch.randn(n_classes, n_features), dim=1))
        self.register_buffer("scale", torch.tensor(1.0))

    @torch.no_grad()
    def start(self, rows: Tensor, scale: float) -> None:
        self.weight.copy_(rows)
        self.scale.fill_(scale)

    def forward(self, features: Tensor) -> Tensor:
        cosines = F.linear(F.normalize(features, dim=1), F.normalize(self.weight, dim=1))
        return self.scale * cosines + self._shift
