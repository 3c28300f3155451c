"""Starts a cosine head from the first training minibatches, when there is no text."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.heads import CosineHead

_IMAGES_A_CLASS = 16
_MOST_STEPS = 100
_SCALES = torch.logspace(1, 2, 21)  # from 10 to CLIP's 100


class ClassMeans(nn.Module):
    """Collects features for the class means. It is a module so that checkpoints hold them."""

    def __init__(self, total_steps: int | None) -> None:
        super().__init__()
        self.most_steps = (
            min(max(total_steps // 10, 1), _MOST_STEPS) if total_steps else _MOST_STEPS
        )
        self.gathering = False
        self.batches: list[tuple[Tensor, Tensor]] = []

    @torch.no_grad()
    def add(self, features: Tensor, labels: Tensor, head: CosineHead) -> None:
        """Set `head` from all the batches so far, and stop `gathering` once they are enough."""
        self.batches.append((F.normalize(features, dim=1), labels))
        features, labels = (torch.cat(parts) for parts in zip(*self.batches, strict=True))
        members = F.one_hot(labels, len(head.weight)).to(features.dtype)
        sums, counts = members.T @ features, members.sum(0)
        rows = torch.where(counts[:, None] > 0, F.normalize(sums, dim=1), head.weight)
        # An image is compared with the others of its class, or every fit would look perfect.
        own = F.cosine_similarity(features, sums[labels] - features)
        cosines = (features @ rows.T).scatter(1, labels[:, None], own[:, None])
        has_others = counts[labels] > 1
        losses = [
            F.cross_entropy(scale * cosines[has_others], labels[has_others], reduction="sum")
            for scale in _SCALES.tolist()
        ]
        head.start(rows, float(_SCALES[int(torch.stack(losses).argmin())]))
        enough = len(labels) >= _IMAGES_A_CLASS * len(rows) and bool(counts.all())
        if enough or len(self.batches) >= self.most_steps:
            self.gathering, self.batches = False, []
