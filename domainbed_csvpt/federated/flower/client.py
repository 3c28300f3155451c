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
from ...hardware import announce_device
from ...methods.registry import find_method
from ...methods.rounds import FederatedTask
from ...methods.settings import configure
from ...training.activations import ActivationFeed
from ..client import feed_of, score, train_client
from .messages import Request, Scored, Status, Trained, as_record, as_tensors, pack, unpack

app = ClientApp()


@app.query()
def report_status(message: Message, context: Context) -> Message:
    """Check the folder and the weights, and compute the features."""
    folder = os.path.abspath(str(context.node_config.get("data", "")))
    status = Status(name=str(context.node_config.get("name") or Path(folder).name))
    try:
        site = _Site(message, context)
        announce_device(site.task.device, site.task.settings.precision)
        for note in site.notes:
            notify(note)
        if isinstance(feed := site.feed(), ActivationFeed):
            feed.activations.rows(0, np.arange(1))
    except InputError as error:
        status.mistake = describe(error)
    return Message(pack(status, {}), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    site = _Site(message, context)
    inner, request = site.split().inner, site.request
    rows = np.stack([np.zeros_like(inner), inner], axis=1)
    private = as_tensors(context.state.array_records.get("private", as_record({})))
    result = train_client(
        site.task, site.feed(), rows, request.number, request.round, site.tensors, private
    )
    context.state["private"] = as_record(result.private)
    tensors, size, loss = result.update
    return Message(pack(Trained(size=size, loss=loss), tensors), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    site = _Site(message, context)
    accuracy = score(site.task, site.feed(), site.tensors, 0, site.split().outer).accuracy()
    return Message(pack(Scored(accuracy=accuracy), {}), reply_to=message)


class _Site:
    def __init__(self, message: Message, context: Context) -> None:
        text, self.tensors = unpack(message.content)
        self.request = request = Request.model_validate_json(text)
        config = context.node_config
        if "data" not in config or config.keys() - {"data", "name", "backbone"}:
            raise InputError(
                f"--node-config takes data, and may have name and backbone; it has {sorted(config)}"
            )
        own = {"backbone": str(config["backbone"])} if "backbone" in config else {}
        method = find_method(request.algorithm, federated=True)
        settings = configure(method, request.settings | own, federated=True)
        self.task = FederatedTask(method, request.classes, settings, request.rounds, request.seed)
        # Checked at every message, because a node may restart with other weights.
        self.task.backbone.check_fingerprint(request.fingerprint, request.output)
        domain = read_client_folder(Path(str(config["data"])).expanduser(), request.classes)
        [self._domain], self.notes = readable([domain], request.classes, settings)
        check_splits({domain.name: len(self._domain.paths)}, HOLDOUT_FRACTION, [], 1)

    def split(self) -> Split:
        size = len(self._domain.paths)
        return split_domain(size, self.request.number, self.request.seed, HOLDOUT_FRACTION, False)

    def feed(self) -> Feed:
        return feed_of(self.task, [self._domain])
