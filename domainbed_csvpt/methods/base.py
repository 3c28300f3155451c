"""The base class of all methods. It trains a linear head with cross-entropy and Adam."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import config
from ..backbones import Backbone
from ..errors import InputError
from ..hardware import resolve_precision, without_tf32
from ..model.class_text import WordSettings, check_words
from ..model.classifier import Classifier
from ..model.text_encoder import TextEncoder

Minibatches = Sequence[tuple[Tensor, Tensor]]
BUILT_IN: dict[str, Any] = {}  # the registry fills it


def joined(minibatches: Minibatches) -> tuple[Tensor, Tensor]:
    """Concatenate the minibatches into one pair of inputs and labels."""
    x, y = (torch.cat(parts) for parts in zip(*minibatches, strict=True))
    return x, y


class Sources(Protocol):
    """The splits of the source domains, without augmentation, as batches for each domain."""

    def training(self) -> Iterable[Iterable[tuple[Tensor, Tensor]]]: ...

    def validation(self) -> Iterable[Iterable[tuple[Tensor, Tensor]]]: ...


class Method(nn.Module):
    """A way to train a classifier on a pretrained backbone. Users select it by its class name.

    Like a DomainBed algorithm, it has `update` and `predict`. `self.model` is the part that is
    stored. `self.classes` has the class names, and `self.n_domains` the number of source domains.
    """

    Settings: ClassVar[Any] = config.Settings
    defaults: ClassVar[Mapping[str, Any]] = {}  # these replace the defaults of `Settings`
    fixed: ClassVar[Mapping[str, Any]] = {}  # settings that a user can't change
    # The paper searches the learning rate and nothing else.
    search: ClassVar[Mapping[str, Any]] = {"lr": {"log_uniform": [1e-4, 1e-2]}}
    # "features": cached features replace images that are not augmented. "text": the same, and the
    # backbone must have a text tower. "pixels": always images. "vit": images, and a plain ViT.
    needs: ClassVar[Literal["features", "text", "pixels", "vit"]] = "pixels"
    baselines: ClassVar[Sequence[str]] = ()  # a report compares it with these algorithms
    default_steps: ClassVar[int | None] = None  # for a method that needs fewer than usual
    centralised: ClassVar[bool] = True
    federated: ClassVar[Any] = None  # its `rounds.Steps`, if it can be federated
    not_saved = ("classes", "n_domains")  # attributes that a checkpoint leaves out

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        super().__init__()
        self.backbone, self.settings = backbone, settings
        self.classes, self.n_domains = list(classes), settings.n_source_domains or 1
        self.model = self.make_model(classes)
        if any(map(nn.parameter.is_lazy, self.model.head.state_dict(keep_vars=True).values())):
            with torch.no_grad():  # a lazy layer gets its shape from its first input
                self.model.head.eval()(torch.zeros(2, self.model._backbone.n_features))
            self.model.head.train()
        if not (parameters := list(self.model.parameters())):
            raise InputError(f"the head of {type(self).__name__} needs at least one nn.Parameter")
        self.optimizer: torch.optim.Optimizer = torch.optim.Adam(
            self.parameter_groups(),
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            fused=not settings.reference and all(p.is_contiguous() for p in parameters),
        )
        self.scaler: torch.amp.GradScaler | None = None

    @staticmethod
    def named(name: str) -> Any:
        """Return a built-in method to build on, as in `class Mine(Method.named("CSVPT"))`."""
        if name not in BUILT_IN:
            raise InputError(config.unknown("built-in method", name, BUILT_IN))
        return BUILT_IN[name]

    @classmethod
    def for_new_run(
        cls, backbone: Backbone, classes: Sequence[str], settings: Any, n_domains: int = 1
    ) -> Self:
        """Build the method for training, on `n_domains` source domains."""
        if settings.n_source_domains not in (None, n_domains):
            raise InputError(f"remove the setting n_source_domains: the data have {n_domains}")
        method = cls(backbone, classes, settings.changed(n_source_domains=n_domains))
        method.begin()
        # Parameters that a subclass adds in `__init__` or `begin` are trained too.
        known = {p for group in method.optimizer.param_groups for p in group["params"]}
        if added := [p for p in method.trained_parameters() if p not in known]:
            method.optimizer.add_param_group({"params": added})
        return method

    @classmethod
    def takes_features(cls) -> bool:
        return cls.needs in ("features", "text")

    @classmethod
    def first_trained_block(cls, backbone: Backbone, settings: Any) -> int:
        """Return the first block that is trained. Above 0, its cached input replaces images."""
        return 0

    @classmethod
    def stored_views(cls, settings: Any) -> int:
        """Return how many augmented copies of that input are cached for each image."""
        return 0

    @classmethod
    def reads_text(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> bool:
        return cls.needs == "text"

    @classmethod
    def needs_class_names(cls, settings: Any) -> bool:
        """Return whether it can't run on a dataset whose classes are only numbers."""
        return cls.needs == "text" and not getattr(settings, "class_words", None)

    @classmethod
    def check(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        """Raise if the method can't run with these arguments. No image has been read yet."""
        if cls.needs == "vit":
            backbone.require_vit()
        if cls.reads_text(backbone, classes, settings):
            has_words = isinstance(settings, WordSettings)
            check_words(backbone, classes, settings if has_words else WordSettings())

    @classmethod
    def check_for_stock_train(cls, settings: Any) -> None:
        """Raise if DomainBed's own `train` script can't run with these settings."""

    @classmethod
    def earlier_defaults(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        """Return the old values of defaults that changed after a run with these `hparams` began."""
        return {}

    @classmethod
    def ignores(cls, values: Mapping[str, Any]) -> set[str]:
        """Return the settings and arguments that have no effect, given these values."""
        return set()

    @classmethod
    def conditions(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        """Return facts, other than settings, that put a run in a report row of its own."""
        return {}

    @property
    def text_tower(self) -> TextEncoder:
        """The backbone's frozen text tower, on this method's device."""
        device = next(self.parameters(), torch.empty(0)).device
        return TextEncoder(self.backbone, self.classes, self.settings, device)

    def make_model(self, classes: Sequence[str]) -> Classifier:
        """Return the model that is stored and that predicts."""
        head = self.make_head(self.backbone.n_features, len(classes))
        return Classifier(self.backbone, classes, self.settings, head)

    def make_head(self, n_features: int, n_classes: int) -> nn.Module:
        """Return a module that maps features, [batch, n_features], to logits."""
        head = nn.Linear(n_features, n_classes)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        return head

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.model.parameters())}]

    def trained_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def begin(self) -> None:
        """Prepare what only training needs. Loading a stored model does not call this."""

    def skip_start(self) -> None:
        """Skip any special first steps, so that an ordinary step can be timed."""

    def fit_before_training(self, sources: Sources) -> None:
        """Fit to the whole splits before the first step. Stock `train` does not call this."""

    def features(self, x: Tensor) -> Tensor:
        """Return the features of `x`, which is images or what the cache holds for them."""
        return x if x.ndim == 2 else self.model.encode(x)

    def predict(self, x: Tensor) -> Tensor:
        return self.model.head(self.features(x))

    def losses(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Return `loss`, which is minimised, and any other values to record.

        An override with a third argument, `domains`, gets each image's source domain number.
        """
        return {"loss": F.cross_entropy(self.predict(x), y)}

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, Tensor]:
        """Take one step. The losses stay tensors, so that a GPU does not have to be waited for."""
        device = minibatches[0][0].device
        if self.scaler is None:
            fp16 = resolve_precision(self.settings.precision, device) == "fp16"
            self.scaler = torch.amp.GradScaler(device.type, enabled=fp16)
        self.optimizer.zero_grad()
        losses = self._checked_losses(minibatches)
        with without_tf32(device):
            self.scaler.scale(losses["loss"]).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return {name: value.detach() for name, value in losses.items()}

    def _checked_losses(self, minibatches: Minibatches) -> dict[str, Tensor]:
        extra, name = {}, f"{type(self).__name__}.losses"
        if "domains" in inspect.signature(self.losses).parameters:
            numbers = [torch.full_like(y, i) for i, (_, y) in enumerate(minibatches)]
            extra["domains"] = torch.cat(numbers)
        result: Any = self.losses(*joined(minibatches), **extra)
        result = result if isinstance(result, Mapping) else {"loss": result}
        if not (isinstance(loss := result.get("loss"), Tensor) and loss.requires_grad):
            raise InputError(f'{name} should return {{"loss": a tensor that has a gradient}}')
        losses = {key: torch.as_tensor(value) for key, value in result.items()}
        if wrong := [key for key, value in losses.items() if value.numel() != 1]:
            raise InputError(f"{name} should return one number as {wrong[0]!r}: take the mean")
        return {key: value.reshape(()) for key, value in losses.items()}
