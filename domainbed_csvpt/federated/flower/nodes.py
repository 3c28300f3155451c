"""Presents Flower's nodes to the server's loop as its clients."""

import time
from collections.abc import Mapping, Sequence
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from ...data.names import check_names
from ...display import notify
from ...errors import InputError, RunError, describe
from ...methods.rounds import Tensors, Update
from .messages import Reply, Request, Scored, Status, Trained, pack, unpack

AnyReply = TypeVar("AnyReply", bound=Reply)
_POLL_SECONDS = 1


class Nodes:
    """The real clients. A client is identified by its name, so it may reconnect as a new node."""

    def __init__(self, grid: Grid, request: Request, timeout: float) -> None:
        self._grid, self._request, self._timeout = grid, request, timeout
        self._nodes: dict[str, int] = {}
        self._asked: set[int] = set()
        self.private: dict[int, Tensors] = {}  # stays empty: each node keeps its own state
        self._await_all()
        clients = self._ask_new_nodes()
        if mistakes := [f"client {c.name}: {c.mistake}" for c in clients.values() if c.mistake]:
            raise InputError("; ".join(mistakes))
        self._nodes = {client.name: node for node, client in clients.items()}
        if len(self._nodes) < len(clients):
            raise InputError("two clients have one name: give each its own in --node-config")
        if not self._nodes:
            raise RunError("no client answered: their logs have the cause")
        check_names("clients", [self._nodes.keys()])
        self.names: Sequence[str] = sorted(self._nodes)

    def train(
        self, round_: int, chosen: Sequence[int], shared: Tensors
    ) -> Mapping[int, Update | str]:
        self._readmit()
        return {
            n: reply if isinstance(reply, str) else Update(reply[1], reply[0].size, reply[0].loss)
            for n, reply in self._ask_clients("train", Trained, chosen, shared, round_).items()
        }

    def score(self, stored: Tensors) -> dict[str, float]:
        scores = {}
        for n, reply in self._ask_clients(
            "evaluate", Scored, range(len(self.names)), stored
        ).items():
            if isinstance(reply, str):
                notify(f"client {self.names[n]} gave no score: {reply}")
            else:
                scores[f"env{n}_out_acc"] = reply[0].accuracy
        if not scores:
            raise RunError("no client scored the model: run again once they are back")
        return scores

    def measures(self) -> dict[str, float]:
        return {}

    def _await_all(self) -> None:
        wanted, deadline = self._request.settings["n_clients"], time.monotonic() + self._timeout
        while (found := len(self._connected())) < wanted and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if found != wanted:
            raise InputError(f"setting n_clients is {wanted}, but {found} clients are connected")

    def _connected(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def _ask_new_nodes(self) -> dict[int, Status]:
        new = self._connected() - self._asked
        self._asked |= new
        clients = {}
        for node, reply in self._ask(
            "query", Status, dict.fromkeys(new, self._request), {}
        ).items():
            if isinstance(reply, str):
                notify(f"node {node} is dropped from the run: {reply}")
            else:
                clients[node] = reply[0]
        return clients

    def _readmit(self) -> None:
        for node, client in self._ask_new_nodes().items():
            if client.name in self._nodes and not client.mistake:
                self._nodes[client.name] = node
            else:
                notify(f"client {client.name} can't join: {client.mistake or 'the run has begun'}")

    def _ask_clients(
        self,
        kind: str,
        answer: type[AnyReply],
        numbers: Sequence[int],
        tensors: Tensors,
        round_: int = 0,
    ) -> dict[int, tuple[AnyReply, Tensors] | str]:
        nodes, connected = {n: self._nodes[self.names[n]] for n in numbers}, self._connected()
        requests = {
            node: self._request.model_copy(update={"number": n, "round": round_})
            for n, node in nodes.items()
            if node in connected
        }
        replies = self._ask(kind, answer, requests, tensors)
        return {n: replies.get(node, "it is not connected") for n, node in nodes.items()}

    def _ask(
        self, kind: str, answer: type[AnyReply], requests: Mapping[int, Request], tensors: Tensors
    ) -> dict[int, tuple[AnyReply, Tensors] | str]:
        """Return each node's answer, or the reason why there is none."""
        silence = f"it did not answer in {self._timeout:g} seconds"
        replies: dict[int, tuple[AnyReply, Tensors] | str] = dict.fromkeys(requests, silence)
        if not requests:
            return replies
        messages = [
            Message(pack(request, tensors), node, kind, ttl=self._timeout)
            for node, request in requests.items()
        ]
        # Flower itself replies for a lost node, so replies are matched by message ID.
        if not (numbers := list(self._grid.push_messages(messages))):  # too large to send together
            numbers = [next(iter(self._grid.push_messages([message])), "") for message in messages]
        if not any(numbers):
            size = sum(tensor.nbytes for tensor in tensors.values())
            raise RunError(
                f"Flower refused a message with {size / 1e6:.1f} MB of tensors: train fewer, "
                "or raise the limit of any proxy before the server"
            )
        sent = {number: node for number, node in zip(numbers, requests, strict=True) if number}
        replies |= dict.fromkeys(
            requests.keys() - sent.values(), "Flower refused the message to it"
        )
        deadline = time.monotonic() + self._timeout
        while sent and time.monotonic() < deadline:
            for reply in self._grid.pull_messages(list(sent)):
                replies[sent.pop(reply.metadata.reply_to_message_id)] = _read(reply, answer)
            if sent:
                time.sleep(_POLL_SECONDS)
        return replies


def _read(reply: Message, answer: type[AnyReply]) -> tuple[AnyReply, Tensors] | str:
    if reply.has_error():
        return f"it failed: {reply.error.reason}"
    try:
        text, tensors = unpack(reply.content)
        return answer.model_validate_json(text), tensors
    except (KeyError, TypeError, ValueError, EOFError) as error:
        return f"its answer can't be read ({describe(error)[:200]})"
