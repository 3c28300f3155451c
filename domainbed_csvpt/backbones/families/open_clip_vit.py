"""open_clip's own VisionTransformer."""

from typing import Any

from torch import nn

from ..vit import BlockParts, ViT, refuse


class OpenClipViT(ViT):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.blocks, self.stack = list(model.transformer.resblocks), "transformer.resblocks"
        for block in self.blocks:
            if not is_open_clip(block, "ResidualAttentionBlock"):
                refuse(model, f"its blocks are {type(block).__name__}")
        if not getattr(model.transformer, "batch_first", True):
            refuse(model, "its transformer is not batch-first")
        self.patch_embedding, self.patch_size = model.conv1, model.patch_size[0]
        self.image_size = model.image_size
        self.tokens, self.width = model.positional_embedding.shape
        self.pools_class_token = model.pool_type == "tok" and model.attn_pool is None

    def parts(self, block: Any) -> BlockParts:
        attention = block.attn
        return BlockParts(
            attention.num_heads, block.ln_1, attention.in_proj_weight, attention.in_proj_bias,
            attention.out_proj, block.ls_1, block.ln_2, block.mlp, block.ls_2,
        )  # fmt: skip

    def qkv_places(self, block: Any) -> list[tuple[nn.Module, str]]:
        return [(block.attn, "in_proj_weight")]


def is_open_clip(module: object, name: str) -> bool:
    # By name, because importing open_clip takes seconds that other backbones need not pay.
    return any(
        kind.__name__ == name and kind.__module__.startswith("open_clip.")
        for kind in type(module).__mro__
    )
