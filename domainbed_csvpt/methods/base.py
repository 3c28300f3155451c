"""What every method shares: cross-entropy, Adam and loss scaling."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..backbones import Backbone
from ..config import Settings
from ..hardware import resolve_precision
from ..model import Classifier

Minibatches = Sequence[tuple[Tensor, Tensor]]


def joined(minibatches: Minibatches) -> tuple[Tensor, Tensor]:
    x, y = (torch.cat(parts) for parts in zip(*minibatches, strict=True))
    return x, y


class Sources(Protocol):
    """The source domains' splits, unaugmented: for each domain, its batches."""

    def training(self) -> Iterable[Iterable[tuple[Tensor, Tensor]]]: ...

    def validation(self) -> Iterable[Iterable[tuple[Tensor, Tensor]]]: ...


class Method(nn.Module):
    """DomainBed's two-method protocol. Losses stay tensors, so that no step waits on the device."""

    def __init__(self, model: Classifier, backbone: Backbone, settings: Settings) -> None:
        super().__init__()
        self.model, self.backbone, self.settings = model, backbone, settings
        self.optimizer = torch.optim.Adam(
            self.parameter_groups(),
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            fused=not settings.reference,
        )
        self.scaler: torch.amp.GradScaler | None = None

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.model.parameters())}]

    def begin(self) -> None:
        """What a new run needs and a stored model does not, such as reading the class names."""

    def study(self, sources: Sources) -> None:
        """Our loop calls this before a new run's first step. Stock `train` does not."""

    def predict(self, x: Tensor) -> Tensor:
        return self.model(x)

    def losses(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """`loss`, which is minimised, and any parts of it that are worth recording."""
        return {"loss": F.cross_entropy(self.predict(x), y)}

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, Tensor]:
        x, y = joined(minibatches)
        if self.scaler is None:  # the device is known only now
            fp16 = resolve_precision(self.settings.precision, x.device) == "fp16"
            self.scaler = torch.amp.GradScaler(x.device.type, enabled=fp16)
        self.optimizer.zero_grad()
        losses = self.losses(x, y)
        self.scaler.scale(losses["loss"]).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return {name: value.detach() for name, value in losses.items()}
