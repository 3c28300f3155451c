"""`hf:`: the text towers of CLIP and SigLIP checkpoints, from timm's blocks."""

from collections.abc import Sequence
from functools import partial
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
    """CLIP's is causal, and reads the end token. SigLIP's reads the last position, padding too."""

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
    tokenizer = Tokenizer.from_file(str(file))
    state = convert(checkpoint.tensors("text_|logit_scale"))
    scale = float(state.pop("logit_scale").exp())
    with torch.device("meta"):
        model = _TextModel(tower_config(checkpoint.config, "text"), state, causal)
    model.load_state_dict(state, assign=True)
    length = model.pos_embed.shape[1]
    tokenizer.enable_truncation(length)
    # CLIP never sees its padding, and its own is the end token, which must be told from it.
    tokenizer.enable_padding(length=length, pad_id=0 if causal else _padding(checkpoint, tokenizer))
    tokenize = partial(_tokenize, tokenizer)
    return TextTower(model, model.token_embedding, tokenize, scale, ignores_padding=causal)


def _padding(checkpoint: Checkpoint, tokenizer: Tokenizer) -> int:
    token = checkpoint.json("tokenizer_config.json")["pad_token"]
    number = tokenizer.token_to_id(token if isinstance(token, str) else token["content"])
    if number is None:
        raise InputError(f"its tokenizer.json lacks the padding token {token}")
    return number


def _tokenize(tokenizer: Tokenizer, texts: Sequence[str]) -> Tensor:
    # Both were trained on lower case, which SigLIP 2's tokenizer leaves to its caller.
    return torch.tensor([tokenizer.encode(text.lower()).ids for text in texts])
