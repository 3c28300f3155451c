"""A method of your own: a small residual adapter on the frozen backbone's features.

export CSVPT_METHODS=examples/adapter.py
csvpt fit DATA --out run --algorithm Adapter --set adapter_width=32
"""

from pydantic import Field
from torch import Tensor, nn

from domainbed_csvpt import Method


class Head(nn.Module):
    def __init__(self, n_features: int, width: int, n_classes: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(n_features, width), nn.Linear(width, n_features)
        self.classify = nn.Linear(n_features, n_classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.classify(features + self.up(self.down(features).relu()))


class Adapter(Method):  # its name is the algorithm's
    class Settings(Method.Settings):
        adapter_width: int = Field(default=64, gt=0)

    defaults = {"lr": 3e-3, "data_augmentation": False}
    search = {"lr": {"log_uniform": [1e-4, 1e-2]}, "adapter_width": [16, 64, 256]}
    needs = "features"  # so the backbone sees each image once

    def make_head(self, n_features: int, n_classes: int) -> nn.Module:
        return Head(n_features, self.settings.adapter_width, n_classes)
