"""A linear head on the frozen backbone's features."""

from .base import Method


class LinearProbe(Method):
    needs = "features"
