"""The text tower as methods use it: it embeds texts, with or without learned context vectors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..backbones import Backbone, load_text_tower
from ..backbones.text_tower import TextTower
from ..hardware import resolve_precision
from .class_text import WordSettings, check_distinct, class_words


class TextEncoder:
    """A frozen text tower. `words` are the class names as it should read them.

    `width` is the size of a context vector. `scale` multiplies cosines to give logits.
    """

    def __init__(
        self, backbone: Backbone, classes: Sequence[str], settings: Any, device: torch.device
    ) -> None:
        self.tower, self._device = _tower_on(backbone.pinned_name, device), device
        self._in_bf16 = resolve_precision(settings.precision, device) == "bf16"  # never fp16
        has_words = isinstance(settings, WordSettings)
        self.words = class_words(classes, settings if has_words else WordSettings())
        _check_words(self.tower, tuple(self.words))
        self.width, self.scale = self.tower.width, self.tower.scale

    def __call__(self, texts: Sequence[str], context: Tensor | None = None) -> Tensor:
        """Return a unit vector for each text, as [texts, n_features].

        `context`, [L, width], is put before every text, and gets a gradient. With K contexts,
        [K, L, width], the result is [K, texts, n_features].
        """
        if context is None:
            return self.tower.encode(texts)
        contexts = context if context.ndim == 3 else context[None]
        tokens = _tokens(self.tower, tuple(texts), contexts.shape[1], self._device)
        repeated = contexts.repeat_interleave(len(texts), dim=0)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._in_bf16):
            embeddings = self.tower.embed(tokens.repeat(len(contexts), 1), repeated)
        return embeddings.view(*context.shape[:-2], len(texts), -1)


@lru_cache(1)  # all the jobs of a process share it
def _tower_on(name: str, device: torch.device) -> TextTower:
    return load_text_tower(name).to(device)


_check_words = lru_cache(1)(check_distinct)


@lru_cache(8)
def _tokens(tower: TextTower, texts: tuple[str, ...], length: int, device: torch.device) -> Tensor:
    return tower.tokenize(texts, length).to(device)
