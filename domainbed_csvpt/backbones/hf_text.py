"""Builds the text towers of Hugging Face's CLIP and SigLIP from timm's blocks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timm.layers import get_act_layer
from timm.models.vision_transformer import Block
from tokenizers import Tokenizer
from torch import Tensor, nn

from ..errors import InputError
from .hf_files import Checkpoint
from .hf_layout import block_arguments, convert, tower_config
from .text_tower import TextTower

_OLD_END_TOKEN = 2  # a wrong value in CLIP's first configurations; its end token is the highest


class _TextModel(nn.Module):
    """A text encoder. CLIP's is causal and pools the end token; SigLIP's pools the last token."""

    def __init__(self, config: dict[str, Any], state: dict[str, Tensor], causal: bool) -> None:
        super().__init__()
        width, arguments = config["hidden_size"], block_arguments(config)
        arguments["act_layer"] = get_act_layer(arguments["act_layer"])
        self.end_token = config["eos_token_id"] if causal else None
        self.token_embedding = nn.Embedding(len(state["token_embedding.weight"]), width)
        self.pos_embed = nn.Parameter(state["pos_embed"])
        self.blocks = nn.ModuleList(
            Block(width, **arguments) for _ in range(config["num_hidden_layers"])
        )
        self.norm = arguments["norm_layer"](width)
        self.head = nn.Linear(width, len(state["head.weight"]), bias=not causal)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.token_embedding(tokens) + self.pos_embed[:, : tokens.shape[1]]
        for block in self.blocks:
            x = block(x, is_causal=self.end_token is not None)
        if self.end_token is None:
            return self.head(self.norm(x[:, -1]))
        marks = tokens if self.end_token == _OLD_END_TOKEN else (tokens == self.end_token).int()
        return self.head(self.norm(x[range(len(x)), marks.argmax(1)]))


def text_tower_of(checkpoint: Checkpoint) -> TextTower:
    causal = checkpoint.config["model_type"] == "clip"
    if not (file := checkpoint.path("tokenizer.json")).exists():
        raise InputError("its text tower needs tokenizer.json: copy that from its repository")
    tokenizer = _read_tokenizer(file)
    state = convert(checkpoint.tensors("text_|logit_scale"))
    scale = float(state.pop("logit_scale").exp())
    with torch.device("meta"):
        model = _TextModel(tower_config(checkpoint.config, "text"), state, causal)
    model.load_state_dict(state, assign=True)
    # CLIP ignores its padding. It pads with its end token, so 0 is used here to tell them apart.
    padding = 0 if causal else _padding(checkpoint, tokenizer)
    tokenize = partial(_tokenize, tokenizer, model.pos_embed.shape[1], padding)
    return TextTower(model, model.token_embedding, tokenize, scale, ignores_padding=causal)


def _read_tokenizer(file: Path) -> Any:
    """Return the file's tokenizer, with its own padding and truncation turned off."""
    tokenizer: Any = Tokenizer.from_file(str(file))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on, only a compiled one can encode
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _padding(checkpoint: Checkpoint, tokenizer: Any) -> int:
    token = checkpoint.json("tokenizer_config.json")["pad_token"]
    number = tokenizer.token_to_id(token if isinstance(token, str) else token["content"])
    if number is None:
        raise InputError(f"its tokenizer.json lacks the padding token {token}")
    return number


def _tokenize(tokenizer: Any, length: int, padding: int, texts: Sequence[str]) -> Tensor:
    """Return [texts, length] token numbers. A text that is cut keeps its end token."""
    # Both were trained on lower case, which SigLIP 2's tokenizer leaves to its caller.
    rows = [list(tokenizer.encode(text.lower()).ids) for text in texts]
    rows = [row[:-1][: length - 1] + row[-1:] for row in rows]
    return torch.tensor([row + [padding] * (length - len(row)) for row in rows])
