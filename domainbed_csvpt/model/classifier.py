"""The model that runs store: a frozen backbone, its prompts and a head."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from ..backbones import Backbone
from ..config import Settings
from ..errors import InputError
from ..hardware import within_memory
from .adapters import AttentionChanges
from .encoder import Encoder
from .heads import Head
from .predicting import classify
from .prompts import Prompts
from .tower import Tower


class Origin(Protocol):
    """What a model needs from the layers above it. `load` gives each model one."""

    def save(self, model: "Classifier", folder: Path) -> None: ...

    def embed(self, model: "Classifier", images: Any) -> Tensor: ...

    def check(self, model: "Classifier", images: Any) -> dict[str, Any]: ...

    def adapt(
        self, model: "Classifier", unlabelled: Any, labelled: Any, add_classes: bool
    ) -> "Classifier": ...


class Classifier(nn.Module):
    """Gives ImageNet-normalised RGB images one logit for each of `classes`.

    Its parameters and its `state_dict()` are the trained tensors alone. The frozen backbone
    follows them to their device.
    """

    _origin: Origin | None = None
    _statistics: Any = None  # of the training features, or the reason why there are none
    _adaptation: dict[str, Any] | None = None  # what `adapt` did
    _has_new_head = False  # `with_head` replaced the head that its method makes

    def __init__(
        self,
        backbone: Backbone,
        classes: Sequence[str],
        settings: Settings,
        head: nn.Module,
        prompts: Prompts | None = None,
        attention: AttentionChanges | None = None,
    ) -> None:
        super().__init__()
        self.classes = list(classes)
        self.image_size = backbone.image_size
        self.prompts, self.attention = prompts, attention
        self.head: Any = head
        self._backbone, self._settings = backbone, settings
        self._encoder: Encoder | None = None

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits on the images' device, which need not be the model's."""
        return self._score(images)[1].to(images.device)

    def classify(
        self, images: Any, *, min_confidence: float = 0.0, reject_unfamiliar: bool = False
    ) -> list[dict[str, Any]]:
        """Return each image's label and probabilities, as `csvpt predict --json` prints them.

        `images` is one or a list of: files, folders, Pillow images, and arrays of [height, width,
        channels]. The label is None below `min_confidence`, and for a rejected unfamiliar image.
        """
        return classify(self, images, min_confidence, reject_unfamiliar)

    def embed(self, images: Any) -> Tensor:
        """Return the features of `images`, as for `classify`: [images, features], on the CPU."""
        return self._require_origin().embed(self, images)

    def check(self, images: Any) -> dict[str, Any]:
        """Say whether unlabelled `images` are like the training images, as `csvpt check` does."""
        return self._require_origin().check(self, images)

    def adapt(
        self, unlabelled: Any = None, labelled: Any = None, add_classes: bool = False
    ) -> "Classifier":
        """Return a new model for the site of these images, as `csvpt adapt` does.

        `unlabelled` is as for `classify`. `labelled` is a folder of class folders, or a CSV file.
        """
        return self._require_origin().adapt(self, unlabelled, labelled, add_classes)

    def features(self, images: Tensor) -> Tensor:
        """Return the image features, computed with the prompts on the model's device."""
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise InputError(
                "images must be floats of shape [batch, 3, height, width], "
                f"not {images.dtype} of shape {list(images.shape)}"
            )
        return within_memory(self.encode, images.to(next(self.parameters()).device))

    def with_head(self, head: Head, classes: Sequence[str]) -> Self:
        """Return a copy of the model that has this head and these classes."""
        if len(classes) != head.out_features:
            raise InputError(f"the head has {head.out_features} classes, not {len(classes)}")
        head = copy.deepcopy(head).to(next(self.parameters()).device)
        shared = {id(part): part for part in (self._backbone, self._statistics)}
        model = copy.deepcopy(self, shared)
        model.head, model.classes, model._has_new_head = head, list(classes), True
        model._adaptation = None
        if model.classes != self.classes:
            model._statistics = None
        return model

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model into a new or empty folder, which `load` and every command can open."""
        self._require_origin().save(self, Path(folder))

    def _unfamiliarity(self) -> Any:
        """Return the module that scores how unlike the training images an image is."""
        if (familiar := self._require_statistics().familiar) is None:
            raise InputError("the model has too few training images to know what is like them")
        return copy.deepcopy(familiar).to(next(self.parameters()).device)

    def _require_statistics(self) -> Any:
        if self._statistics is None or isinstance(self._statistics, str):
            raise InputError(
                self._statistics or "the model has no statistics of its training images"
            )
        return self._statistics

    def _require_origin(self) -> Origin:
        if self._origin is None:
            raise InputError("this needs a model that load, fit or auto returned")
        return self._origin

    def _score(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the logits of a batch of images."""
        features = self.features(images)
        return features, self.head(features)

    def _trained_backbone(self) -> Backbone:
        """Return the backbone that the prompts and the head work with."""
        return self._backbone

    def _merged(self) -> "Classifier":
        """Return an equivalent model whose low-rank updates are added into its own backbone."""
        if self.attention is None or self.attention.up is None:
            return self
        backbone = replace(self._backbone, model=self._backbone.replica())
        self.attention.merge_into(backbone.vit)
        merged = copy.deepcopy(self, {id(self._backbone): backbone})
        assert merged.attention is not None
        merged.attention.down = merged.attention.up = None
        return merged

    def encode(self, images: Tensor) -> Tensor:
        """Return the features of images, or of the stored input of the first trained block."""
        like, encoder = next(self.parameters()), self._encoder
        if encoder is None or (encoder.device, encoder.dtype) != (like.device, like.dtype):
            with torch.inference_mode(False):  # it may be used for training later
                encoder = Encoder(
                    self._backbone, self.prompts, self.attention, self._settings, like
                )
            self._encoder = encoder
        return encoder(images, self.training)

    def __getstate__(self) -> dict[str, Any]:
        # A copy builds its own encoder: compiled code can't be pickled.
        return {**super().__getstate__(), "_encoder": None}


class TunedClassifier(Classifier):
    """A classifier whose whole backbone is trained, and so is part of its `state_dict()`."""

    def __init__(
        self, backbone: Backbone, classes: Sequence[str], settings: Settings, head: Any
    ) -> None:
        super().__init__(backbone, classes, settings, head)
        head.reset_parameters()  # as DomainBed's fine-tuned baselines start
        self.tower = Tower(backbone, settings.precision)

    def _trained_backbone(self) -> Backbone:
        return replace(self._backbone, model=self.tower.vit)

    def encode(self, images: Tensor) -> Tensor:
        return self.tower(images)
