"""What a model took each image for. Every score is computed from that."""

from typing import NamedTuple

from torch import Tensor


class Predictions(NamedTuple):
    labels: Tensor
    guesses: Tensor
    confidences: Tensor  # the probability of each guess

    def accuracy(self) -> float:
        return int((self.guesses == self.labels).sum()) / len(self.labels)
