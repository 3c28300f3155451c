"""The ClientApp. Its node's `data` is a folder of class folders.

`context.state` stays on the node. It holds the query prompt between messages.
"""

import os
from pathlib import Path

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from ...config import HOLDOUT_FRACTION
from ...data.feeds import Feed
from ...data.folders import read_client_folder
from ...data.reading import readable
from ...data.splits import Split, check_splits, split_domain
from ...display import notify
from ...errors import InputError, describe
from ...methods.registry import find_method
from ...methods.rounds import FederatedTask
from ...methods.settings import configure
from ...training.activations import ActivationFeed
from ..client import feed_of, score, take_turn
from .messages import Greeting, Order, Scored, Trained, as_record, as_tensors, pack, unpack

app = ClientApp()


@app.query()
def greet(message: Message, context: Context) -> Message:
    """Check the folder and the weights, and compute the features."""
    folder = os.path.abspath(str(context.node_config.get("data", "")))
    greeting = Greeting(name=str(context.node_config.get("name") or Path(folder).name))
    try:
        site = _Site(message, context)
        for note in site.notes:
            notify(note)
        if isinstance(feed := site.feed(), ActivationFeed):
            feed.activations.rows(0, np.arange(1))
    except InputError as error:
        greeting.mistake = describe(error)
    return Message(pack(greeting, {}), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    site = _Site(message, context)
    inner, order = site.split().inner, site.order
    rows = np.stack([np.zeros_like(inner), inner], axis=1)
    private = as_tensors(context.state.array_records.get("private", as_record({})))
    turn = take_turn(site.task, site.feed(), rows, order.number, order.round, site.tensors, private)
    context.state["private"] = as_record(turn.private)
    tensors, size, loss = turn.update
    return Message(pack(Trained(size=size, loss=loss), tensors), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    site = _Site(message, context)
    accuracy = score(site.task, site.feed(), site.tensors, 0, site.split().outer).accuracy()
    return Message(pack(Scored(accuracy=accuracy), {}), reply_to=message)


class _Site:
    def __init__(self, message: Message, context: Context) -> None:
        text, self.tensors = unpack(message.content)
        self.order = order = Order.model_validate_json(text)
        config = context.node_config
        if "data" not in config or config.keys() - {"data", "name", "backbone"}:
            raise InputError(
                f"--node-config takes data, and may have name and backbone; it has {sorted(config)}"
            )
        own = {"backbone": str(config["backbone"])} if "backbone" in config else {}
        method = find_method(order.algorithm, federated=True)
        settings = configure(method, order.settings | own, federated=True)
        self.task = FederatedTask(method, order.classes, settings, order.rounds, order.seed)
        # At every message, since a node may come back with other weights.
        self.task.backbone.check_fingerprint(order.fingerprint)
        domain = read_client_folder(Path(str(config["data"])).expanduser(), order.classes)
        [self._domain], self.notes = readable([domain], order.classes, settings)
        check_splits({domain.name: len(self._domain.paths)}, HOLDOUT_FRACTION, [], 1)

    def split(self) -> Split:
        size = len(self._domain.paths)
        return split_domain(size, self.order.number, self.order.seed, HOLDOUT_FRACTION, False)

    def feed(self) -> Feed:
        return feed_of(self.task, [self._domain])
