"""`csvpt explain`, against the attention of Hugging Face's own ViT."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import IMAGENET, fit_any, randomise
from torch.nn import functional as F
from transformers import ViTConfig, ViTModel

from domainbed_csvpt.backbones import load_backbone
from domainbed_csvpt.backbones.block import Block, Changes
from domainbed_csvpt.backbones.families import inspect_vit
from domainbed_csvpt.explain.attention import Attention, attention_of
from domainbed_csvpt.model.patching import VARIANTS, PromptShape

TOKENS, PROMPTS = 17, 3


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """The same weights in transformers and as our backbone."""
    folder = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "image_size": 32, "patch_size": 8}
    config = ViTConfig(num_hidden_layers=3, num_attention_heads=4, **sizes)
    torch.manual_seed(0)
    randomise(ViTModel(config, add_pooling_layer=False)).save_pretrained(folder)
    preprocessing = {"size": 32, "image_mean": IMAGENET[0], "image_std": IMAGENET[1]}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    theirs = ViTModel.from_pretrained(folder, attn_implementation="eager", add_pooling_layer=False)
    return theirs.eval(), load_backbone(f"hf:{folder}")


@torch.no_grad()
def their_attention(model, prompts, image):
    def insert(layer, x, *rest):
        context = x[:, :TOKENS]
        return torch.cat([context, prompts(context, layer)], dim=1), *rest

    blocks = [module for module in model.modules() if type(module).__name__ == "ViTLayer"]
    hooks = [
        block.register_forward_pre_hook(lambda _, args, layer=layer: insert(layer, *args))
        for layer, block in enumerate(blocks[: prompts.layers if prompts else 0])
    ]
    weights = [layer[0].numpy() for layer in model(image[None], output_attentions=True).attentions]
    for hook in hooks:
        hook.remove()
    return weights


@pytest.mark.parametrize("name", [None, "CSVPT", "VPT", "CSVPTShallow"])
def test_rollout_and_shares_follow_from_an_independent_models_attention(name, twins):
    theirs, backbone = twins
    prompts = name and randomise(
        VARIANTS[name].new_prompts(backbone.vit, PromptShape(n_prompts=PROMPTS))
    )
    image = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(0))
    weights, ours = their_attention(theirs, prompts, image), attention_of(backbone, prompts, image)
    kept = TOKENS + PROMPTS * (name == "CSVPTShallow")
    source = np.eye(kept)[0]  # the class token, followed back from the last layer
    for layer in reversed(weights):
        mixing = layer.mean(axis=0)[:kept, :kept] + np.eye(kept)
        source = source @ (mixing / mixing.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(ours.rollout().flatten(), source[1:TOKENS], atol=1e-6)
    shares = [layer[:, :TOKENS, TOKENS:].sum(axis=2) for layer in weights]
    np.testing.assert_allclose(1 - ours.context_share(), shares, atol=1e-5)
    assert source[1:TOKENS].std() > 1e-3


def test_equation_11_is_an_identity(twins):
    vit = inspect_vit(twins[1].replica())
    block = Block(vit.parts(vit.blocks[0]), torch.float32)
    torch.manual_seed(0)
    x, prompts = torch.randn(1, TOKENS, 32), torch.randn(1, PROMPTS, 32)
    layers = [block.attention(x, prompts, Changes(), None)[0]]
    share = Attention(layers, TOKENS, 4, None).context_share()[..., None]
    q, k, v = block._project(x, prompts, Changes(), None, False)
    context, prompt = (
        F.scaled_dot_product_attention(q, k[:, :, part], v[:, :, part])
        for part in (slice(TOKENS), slice(TOKENS, None))
    )
    whole = F.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(share * context + (1 - share) * prompt, whole)
    assert 0.05 < share.mean() < 0.95


def test_the_figure_has_a_column_for_the_image_the_backbone_and_each_run(
    csvpt, data, small, timm_vit, tmp_path
):
    runs = [tmp_path / name for name in ("$a_{", "b", "c")]
    for run, name in zip(runs, ("CSVPT", "CSVPT", "MIRO"), strict=True):
        fit_any(data, run, algorithm=name, steps=2, **small | {"backbone": timm_vit})
    image, figure = data / "art/red/0.png", tmp_path / "figure.png"
    out = csvpt("explain", *runs, "--image", image, "--image", image, "--out", figure).out
    assert Image.open(figure).width == 5 * 300 and out.count("CSVPT") == 2
    assert "overwrite" in csvpt("explain", runs[0], "--image", image, "--out", image, status=2).err
