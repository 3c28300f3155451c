"""Flower looks for an app's two halves in the app's own folder."""

from domainbed_csvpt.federated.flower.client import app as client
from domainbed_csvpt.federated.flower.server import app as server

__all__ = ["client", "server"]
