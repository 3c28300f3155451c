"""timm's VisionTransformer, which `hf:` checkpoints are read into as well."""

from typing import Any

from timm.layers import Attention, AttentionPoolLatent, PatchEmbed
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from ..vit import BlockParts, ViT, refuse

_KNOWN_LAYERS = {
    *("qkv", "q_proj", "k_proj", "v_proj", "q_norm", "k_norm"),
    *("attn_drop", "norm", "proj", "proj_drop", "parametrizations"),
}


class TimmViT(ViT):
    block_kind: Any = Block
    attention_kinds: tuple[Any, ...] = (Attention,)

    def __init__(self, model: Any, stack: str) -> None:
        super().__init__(model)
        self.blocks, self.stack, self.width = list(model.blocks), stack, model.embed_dim
        if not isinstance(model.patch_embed, PatchEmbed):
            refuse(model, f"its patches come from a {type(model.patch_embed).__name__}")
        for block in model.blocks:
            self._check(block)
        self.patch_embedding = model.patch_embed.proj
        self.patch_size = model.patch_embed.patch_size[0]
        self.image_size = model.patch_embed.img_size
        self.tokens = model.num_prefix_tokens + model.patch_embed.num_patches
        self._distilled = hasattr(model, "dist_token")  # it averages its first two tokens
        pools_token = model.global_pool == "token" and model.attn_pool is None
        self.pools_class_token = pools_token and not self._distilled

    def _check(self, block: Any) -> None:
        if type(block) is not self.block_kind:
            refuse(self.model, f"its blocks are {type(block).__name__}")
        if type(block.attn) not in self.attention_kinds:
            refuse(self.model, f"its attention is {type(block.attn).__name__}")
        if wrong := sorted(dict(block.attn.named_children()).keys() - _KNOWN_LAYERS):
            refuse(self.model, f"its attention has a {wrong[0]}")
        rows = sum(len(getattr(*place)) for place in self.qkv_places(block))
        if rows != 3 * self.width:
            refuse(self.model, "its queries, keys and values are not each as wide as its tokens")

    def parts(self, block: Any) -> BlockParts:
        attention = block.attn
        return BlockParts(
            attention.num_heads, block.norm1, attention.qkv.weight, attention.qkv.bias,
            attention.proj, block.ls1, block.norm2, block.mlp, block.ls2,
            attention.q_norm, attention.k_norm, attention.norm,
        )  # fmt: skip

    def qkv_places(self, block: Any) -> list[tuple[nn.Module, str]]:
        return [(block.attn.qkv, "weight")]

    def pooling(self, tokens: Tensor) -> Tensor:
        if self._distilled:
            return F.pad(tokens.new_full([2], 0.5), (0, self.tokens - 2))
        head = self.model.attn_pool
        if not isinstance(head, AttentionPoolLatent):
            return super().pooling(tokens)
        reads_all = getattr(self.model, "pool_include_prefix", True)
        skipped = 0 if reads_all else self.model.num_prefix_tokens
        shape = head.num_heads, head.head_dim
        query = head.q_norm(head.q(head.latent[0, 0]).view(shape))
        keys = head.kv(self.model.norm(tokens[skipped:])).unflatten(1, (2, *shape))[:, 0]
        scores = (head.k_norm(keys) * query).sum(2) * head.scale  # [T, heads]
        return F.pad(scores.softmax(0).mean(1), (skipped, 0))
