"""Draws the paper's Figure 4: images, each model's rollout over them, and the prompts' share."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..backbones import Backbone
from ..data.images import Plane, normalise, to_floats
from ..display import visible
from ..model.classifier import Classifier
from ..plots import new_figure, render
from .attention import Attention, attention_of

_SHOWN_SIZE = 224


@dataclass(frozen=True)
class Column:
    title: str
    attention: list[Attention]  # for each image
    captions: list[str]
    has_prompts: bool = False

    def prompt_share(self) -> Tensor:
        """Return 1 - λ by layer, averaged over the images and the heads.

        [2, layers]: for the tokens that the image feature reads, and for all context tokens.
        """
        shares = [(1 - a.context_share().mean(1), a.pooling) for a in self.attention]
        return torch.stack([torch.stack([s @ read, s.mean(1)]) for s, read in shares]).mean(0)


@torch.no_grad()
def columns_for(
    models: Sequence[tuple[str, Classifier]], images: Sequence[Image.Image]
) -> list[Column]:
    """Return a column for each pretrained backbone, and then one for each named model."""
    pretrained: dict[tuple[str, int], Column] = {}
    columns = []
    for title, model in models:
        backbone: Backbone = model._backbone
        pixels = np.stack([Plane(model.image_size).of(image)["pixels"] for image in images])
        batch = normalise(to_floats(torch.from_numpy(pixels)))
        if (key := (backbone.fingerprint, backbone.image_size)) not in pretrained:
            attention = [attention_of(backbone, None, x) for x in batch]
            name = f"pretrained\n{backbone.name}, {backbone.image_size} px"
            pretrained[key] = Column(name, attention, [""] * len(images))
        probabilities, labels = model(batch).softmax(1).max(1)
        captions = [
            f"{model.classes[i]} {p:.0%}" for i, p in zip(labels, probabilities, strict=True)
        ]
        attention = [
            attention_of(model._trained_backbone(), model.prompts, x, model.attention)
            for x in batch
        ]
        columns.append(Column(title, attention, captions, model.prompts is not None))
    return [*pretrained.values(), *columns]


def draw(images: Sequence[Image.Image], columns: Sequence[Column], suffix: str) -> bytes:
    prompted = [column for column in columns if column.has_prompts]
    heights = [0.6 + 2.0 * len(images), *([2.4] if prompted else [])]
    with new_figure(2.0 * (1 + len(columns)), sum(heights)) as figure:
        top, *bottom = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False).flat
        grid = top.subplots(len(images), 1 + len(columns), squeeze=False)
        for number, (image, line) in enumerate(zip(images, grid, strict=True)):
            pixels = Plane(_SHOWN_SIZE).of(image)["pixels"]
            line[0].imshow(pixels)
            for column, axes in zip(columns, line[1:], strict=True):
                _draw_rollout(axes, pixels, column.attention[number].rollout())
                axes.set_xlabel(_wrap(column.captions[number]))
        for axes in grid.flat:
            axes.set(xticks=[], yticks=[])
        for axes, title in zip(grid[0], ["image", *(c.title for c in columns)], strict=True):
            axes.set_title(_wrap(title), fontsize=8)
        if prompted:
            _draw_shares(bottom[0], prompted)
        return render(figure, suffix)


def _draw_rollout(axes: Any, pixels: np.ndarray, rollout: Tensor) -> None:
    axes.imshow(pixels.mean(axis=2), cmap="gray", vmin=0, vmax=255)
    box = (-0.5, _SHOWN_SIZE - 0.5, _SHOWN_SIZE - 0.5, -0.5)
    # The scale is logarithmic, because a ViT often puts much of its attention on a few patches.
    axes.imshow(
        rollout.log().numpy(), cmap="inferno", alpha=0.6, extent=box, interpolation="bicubic"
    )


def _draw_shares(figure: Any, columns: Sequence[Column]) -> None:
    left, right = figure.subplots(1, 2, sharey=True)
    for column in columns:
        share = 100 * column.prompt_share()
        layers = range(1, share.shape[1] + 1)
        left.plot(layers, share[0].numpy(), marker="o", markersize=3)
        right.plot(layers, share[1].numpy(), marker="o", markersize=3)
    for axes, title in ((left, "from the pooled tokens"), (right, "from all context tokens")):
        axes.set(title=title, xlabel="layer", ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
    left.set_ylabel("attention to prompts, 1 - λ (%)")
    right.legend(right.lines, [visible(" ".join(c.title.split())) for c in columns], fontsize=7)


def _wrap(text: str) -> str:
    return "\n".join(textwrap.fill(visible(line), 26) for line in text.splitlines())
