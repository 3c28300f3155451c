"""What a method declares, and what all of them share: cross-entropy, Adam and loss scaling."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import config
from ..backbones import Backbone
from ..errors import InputError
from ..hardware import resolve_precision
from ..model.class_text import check_words
from ..model.classifier import Classifier

if TYPE_CHECKING:
    from .rounds import Steps

Minibatches = Sequence[tuple[Tensor, Tensor]]


def joined(minibatches: Minibatches) -> tuple[Tensor, Tensor]:
    x, y = (torch.cat(parts) for parts in zip(*minibatches, strict=True))
    return x, y


class Sources(Protocol):
    """The source domains' splits, unaugmented: for each domain, its batches."""

    def training(self) -> Iterable[Iterable[tuple[Tensor, Tensor]]]: ...

    def validation(self) -> Iterable[Iterable[tuple[Tensor, Tensor]]]: ...


class Method(nn.Module):
    """A way to train a classifier on a pretrained backbone. Its class's name is what users type.

    It has DomainBed's two-method protocol. Losses stay tensors, so no step waits on the device.
    """

    Settings: ClassVar[Any] = config.Settings
    defaults: ClassVar[Mapping[str, Any]] = {}  # in place of those of `Settings`
    _first_defaults: ClassVar[Mapping[str, Any]] = {}  # where the first release had others
    fixed: ClassVar[Mapping[str, Any]] = {}  # whatever is given
    # The paper searches the learning rate and nothing else.
    search: ClassVar[Mapping[str, Any]] = {"lr": {"log_uniform": [1e-4, 1e-2]}}
    # "features": stored ones stand in for unaugmented images. "text": the same, and the class
    # names are read. "pixels": always images. "vit": images, and a ViT that we can take apart.
    needs: ClassVar[Literal["features", "text", "pixels", "vit"]] = "pixels"
    baselines: ClassVar[Sequence[str]] = ()  # a report pairs it with these
    default_steps: ClassVar[int | None] = None  # of a job, where that is not the dataset's number
    centralised: ClassVar[bool] = True
    federated: ClassVar["Steps | None"] = None

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        super().__init__()
        self.backbone, self.settings = backbone, settings
        self.model = self.make_model(classes)
        self.optimizer = torch.optim.Adam(
            self.parameter_groups(),
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            fused=not settings.reference,
        )
        self.scaler: torch.amp.GradScaler | None = None

    @staticmethod
    def named(name: str) -> Any:
        """A built-in method, to build on: `class Mine(Method.named("CSVPT"))`."""
        from .registry import built_in

        if name not in built_in():
            raise InputError(config.unknown("built-in method", name, built_in()))
        return built_in()[name]

    @classmethod
    def for_new_run(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> Self:
        method = cls(backbone, classes, settings)
        # Parameters that a subclass adds after this class's `__init__` are trained as well.
        held = {p for group in method.optimizer.param_groups for p in group["params"]}
        if later := [p for p in method.trained_parameters() if p not in held]:
            method.optimizer.add_param_group({"params": later})
        method.begin()
        return method

    @classmethod
    def takes_features(cls) -> bool:
        return cls.needs in ("features", "text")

    @classmethod
    def first_trained_block(cls, backbone: Backbone, settings: Any) -> int:
        """Where it is not 0, its stored input may stand in for images."""
        return 0

    @classmethod
    def reads_text(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> bool:
        return cls.needs == "text"

    @classmethod
    def check(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        """Raise now what a run would begin with, before any image is read."""
        if cls.needs == "vit":
            backbone.require_vit()
        if cls.reads_text(backbone, classes, settings):
            check_words(backbone, classes, settings)

    @classmethod
    def ignores(cls, values: Mapping[str, Any]) -> set[str]:
        """Those of its `Settings` that change nothing, beside these values of the others."""
        return set()

    @classmethod
    def conditions(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        """What sets a run apart in a report, beyond its settings."""
        return {}

    def make_model(self, classes: Sequence[str]) -> Classifier:
        """All that is stored, and all that predicts."""
        head = self.make_head(self.backbone.n_features, len(classes))
        return Classifier(self.backbone, classes, self.settings, head)

    def make_head(self, n_features: int, n_classes: int) -> nn.Module:
        """Features, [B, n_features] -> logits."""
        head = nn.Linear(n_features, n_classes)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        return head

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.model.parameters())}]

    def trained_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def begin(self) -> None:
        """What a new run needs and a stored model does not, such as reading the class names."""

    def skip_start(self) -> None:
        """Have the next step be an ordinary one, to time it."""

    def study(self, sources: Sources) -> None:
        """Our loop calls this before a new run's first step. Stock `train` does not."""

    def features(self, x: Tensor) -> Tensor:
        """`x` is images or, where the method allows, what the store holds of them."""
        return x if x.ndim == 2 else self.model.encode(x)

    def predict(self, x: Tensor) -> Tensor:
        return self.model.head(self.features(x))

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
