"""Heads that compare an image feature with class embeddings, by their cosine."""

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


class CosineHead(nn.Module):
    """Logits are the cosines between a feature and the rows of `weight`, times `scale`.

    `shift` changes no probability. It makes a SigLIP's logits its makers'.
    """

    scale: Tensor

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


class AdaptedHead(CosineHead):
    """FedCLIP's: the feature f becomes softmax(W₂ tanh(W₁ f + b₁) + b₂) ⊙ f first."""

    def __init__(self, n_features: int, n_classes: int) -> None:
        super().__init__(n_features, n_classes)
        self.first, self.second = (nn.Linear(n_features, n_features) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(self.second(self.first(features).tanh()).softmax(1) * features)


class EnsembleHead(CosineHead):
    """DiPrompT's: each image has class embeddings of its own, Z = Z_G + Σ w_m Z_m.

    `weight` is Z_G, and `domains` the unit vectors Z_m, [M, classes, F].
    """

    def __init__(self, n_features: int, n_classes: int, n_domains: int) -> None:
        super().__init__(n_features, n_classes)
        self.domains = nn.Parameter(torch.zeros(n_domains, n_classes, n_features))

    def forward(self, features: Tensor) -> Tensor:
        features = F.normalize(features, dim=1)
        best = torch.einsum("bf,mcf->bmc", features, self.domains).amax(2)
        shares = best.clamp(min=1e-6)  # a cosine can be negative, and a weight must not
        shares = shares / shares.sum(1, keepdim=True)
        classes = self.weight + torch.einsum("bm,mcf->bcf", shares, self.domains)
        return self.scale * (F.normalize(classes, dim=2) * features[:, None]).sum(2)


TEXT_METHODS = ("DiPrompT", "PromptFL", "FedCLIP")


def federated_head(algorithm: str, n_features: int, n_classes: int, n_domains: int) -> CosineHead:
    if algorithm == "DiPrompT":
        return EnsembleHead(n_features, n_classes, n_domains)
    return (AdaptedHead if algorithm == "FedCLIP" else CosineHead)(n_features, n_classes)
