"""ZeroShot: the head is the text embeddings of the class names, and nothing is trained."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..data.feeds import Batch
from ..model.class_text import TextSettings, text_head
from ..model.heads import CosineHead
from .base import Method, Minibatches, joined
from .rounds import ClientSettings, FederatedTask, Local, Steps, Tensors, cosine_head


def _client_step(
    task: FederatedTask, shared: Tensors, private: Tensors, batches: Iterable[Batch], round_: int
) -> Local:
    method = task.method_with(_stored(task, shared))
    return Local({}, [method.update([batch])["loss"] for batch in batches], {})


def _stored(task: FederatedTask, state: Tensors) -> Tensors:
    return cosine_head(*text_head(task.backbone, task.classes, task.settings))


class ZeroShot(Method):
    Settings = TextSettings
    defaults = {"data_augmentation": False}  # so that its features are computed once
    fixed = {"head": "cosine", "head_start": "text"}
    needs = "text"
    default_steps = 1  # more would change nothing
    federated = Steps(lambda task: {}, _client_step, _stored)

    @classmethod
    def ignores(cls, values: Mapping[str, Any]) -> set[str]:
        training = {"lr", "weight_decay", "batch_size", "class_balanced", "compile", "patience"}
        training |= {"data_augmentation", "score_step_0", "steps", "rounds", "checkpoint_freq"}
        return training | ClientSettings.model_fields.keys() - Method.Settings.model_fields.keys()

    def trained_parameters(self) -> list[torch.nn.Parameter]:
        return []

    def make_head(self, n_features: int, n_classes: int) -> CosineHead:
        return CosineHead(n_features, n_classes, self.backbone.logit_shift)

    def begin(self) -> None:
        self.model.head.start(*text_head(self.backbone, self.model.classes, self.settings))

    @torch.no_grad()
    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, Tensor]:
        return self.losses(*joined(minibatches))
