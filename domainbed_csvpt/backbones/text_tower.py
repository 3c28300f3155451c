"""A text tower of any library. It embeds texts, optionally after learned context vectors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import InputError

CLIP_VOCABULARY = 49408  # the number of tokens in CLIP's English vocabulary
_BATCH_SIZE = 64
_PLACEHOLDER = "the"  # it must be one token, and "a" is two in SigLIP's vocabulary


class TextTower:
    """A frozen text encoder. It is not an nn.Module, so it is never trained or stored."""

    def __init__(
        self,
        model: nn.Module,
        embedding: nn.Embedding,
        tokenizer: Callable[[Sequence[str]], Tensor],
        scale: float,
        *,
        ignores_padding: bool,
    ) -> None:
        """With `ignores_padding`, sequences are cut after their end token, which saves time."""
        self.scale = scale  # the model's temperature
        self._model, self._tokenizer = model.requires_grad_(False).eval(), tokenizer
        self._embedding, self._cuts = embedding, ignores_padding
        self.width: int = self._embedding.embedding_dim
        self.english_only = embedding.num_embeddings == CLIP_VOCABULARY
        empty, one = tokenizer(["", _PLACEHOLDER])
        self._padding = int(empty[-1])
        self._first_word = int((empty != one).nonzero()[0])
        # A text that was cut has no padding at this position. SigLIP pads with its end token,
        # which a cut text has too, so there the position before the last one is looked at.
        self._last = -2 if empty[self._first_word] == self._padding else -1

    def to(self, device: torch.device) -> "TextTower":
        self._model.to(device)
        return self

    def tokenize(self, texts: Sequence[str], context: int = 0) -> Tensor:
        """Return [texts, tokens], with room for `context` vectors before each text."""
        tokens = self._tokenizer([f"{_PLACEHOLDER} " * context + text for text in texts])
        for text, row in zip(texts, tokens, strict=True):
            if row[self._last] != self._padding:
                after = f" after {context} context vectors" if context else ""
                raise InputError(
                    f"{text!r} is too long for the text tower's {len(row)} tokens{after}"
                )
        if tokens.max() >= self._embedding.num_embeddings:
            raise InputError("this backbone's tokenizer has words that its text tower lacks")
        if self._cuts:
            tokens = tokens[:, : int((tokens != self._padding).nonzero()[:, 1].max()) + 1]
        return tokens.to(self._embedding.weight.device)

    def embed(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        """Return unit vectors, [texts, F]. `context`, [texts, L, width], fills the room for it."""
        if context is None:
            return F.normalize(self._model(tokens).float(), dim=-1)
        start, end = self._first_word, self._first_word + context.shape[1]
        with self._embedding.register_forward_hook(
            lambda _, __, words: torch.cat([words[:, :start], context, words[:, end:]], dim=1)
        ):
            return self.embed(tokens)

    def vectors(self, text: str) -> Tensor:
        """Return the token embeddings of the text's own words, [tokens, width]."""
        empty, row = self._tokenizer(["", text])
        length = int((row != self._padding).sum() - (empty != self._padding).sum())
        words = row[self._first_word : self._first_word + length]
        return self._embedding(words.to(self._embedding.weight.device))

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> Tensor:
        starts = range(0, len(texts), _BATCH_SIZE)
        return torch.cat([self.embed(self.tokenize(texts[i : i + _BATCH_SIZE])) for i in starts])
