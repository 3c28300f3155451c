"""Flower's nodes, as the server's loop wants its clients."""

import time
from collections.abc import Mapping, Sequence
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from ...data.names import check_names
from ...display import notify
from ...errors import InputError, RunError, describe
from ...methods.rounds import Tensors, Update
from .messages import Answer, Greeting, Order, Scored, Trained, pack, unpack

AnyAnswer = TypeVar("AnyAnswer", bound=Answer)
_POLL_SECONDS = 1


class Nodes:
    """A client is known by its name, so it may come back as another node."""

    def __init__(self, grid: Grid, order: Order, timeout: float) -> None:
        self._grid, self._order, self._timeout = grid, order, timeout
        self._nodes: dict[str, int] = {}
        self._greeted: set[int] = set()
        self.private: dict[int, Tensors] = {}  # the nodes keep their own
        self._await_all()
        greetings = self._greet()
        if mistakes := [f"client {g.name}: {g.mistake}" for g in greetings.values() if g.mistake]:
            raise InputError("; ".join(mistakes))
        self._nodes = {greeting.name: node for node, greeting in greetings.items()}
        if len(self._nodes) < len(greetings):
            raise InputError("two clients have one name: give each its own in --node-config")
        if not self._nodes:
            raise RunError("no client answered: their logs have the cause")
        check_names("clients", [self._nodes.keys()])
        self.names: Sequence[str] = sorted(self._nodes)

    def train(
        self, round_: int, chosen: Sequence[int], shared: Tensors
    ) -> Mapping[int, Update | str]:
        self._welcome_back()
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
        wanted, deadline = self._order.settings["n_clients"], time.monotonic() + self._timeout
        while (found := len(self._connected())) < wanted and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if found != wanted:
            raise InputError(f"setting n_clients is {wanted}, but {found} clients are connected")

    def _connected(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def _greet(self) -> dict[int, Greeting]:
        new = self._connected() - self._greeted
        self._greeted |= new
        greetings = {}
        for node, reply in self._ask(
            "query", Greeting, dict.fromkeys(new, self._order), {}
        ).items():
            if isinstance(reply, str):
                notify(f"node {node} is left out of the run: {reply}")
            else:
                greetings[node] = reply[0]
        return greetings

    def _welcome_back(self) -> None:
        for node, greeting in self._greet().items():
            if greeting.name in self._nodes and not greeting.mistake:
                self._nodes[greeting.name] = node
            else:
                notify(
                    f"client {greeting.name} can't join: {greeting.mistake or 'the run has begun'}"
                )

    def _ask_clients(
        self,
        kind: str,
        answer: type[AnyAnswer],
        numbers: Sequence[int],
        tensors: Tensors,
        round_: int = 0,
    ) -> dict[int, tuple[AnyAnswer, Tensors] | str]:
        nodes, connected = {n: self._nodes[self.names[n]] for n in numbers}, self._connected()
        orders = {
            node: self._order.model_copy(update={"number": n, "round": round_})
            for n, node in nodes.items()
            if node in connected
        }
        replies = self._ask(kind, answer, orders, tensors)
        return {n: replies.get(node, "it is not connected") for n, node in nodes.items()}

    def _ask(
        self, kind: str, answer: type[AnyAnswer], orders: Mapping[int, Order], tensors: Tensors
    ) -> dict[int, tuple[AnyAnswer, Tensors] | str]:
        """Each node's answer, or why there is none."""
        silence = f"it did not answer in {self._timeout:g} seconds"
        replies: dict[int, tuple[AnyAnswer, Tensors] | str] = dict.fromkeys(orders, silence)
        if not orders:
            return replies
        messages = [
            Message(pack(order, tensors), node, kind, ttl=self._timeout)
            for node, order in orders.items()
        ]
        # Flower itself answers for a node that it has lost, so a reply's sender says nothing.
        if not (numbers := list(self._grid.push_messages(messages))):  # too large together
            numbers = [next(iter(self._grid.push_messages([message])), "") for message in messages]
        if not any(numbers):
            size = sum(tensor.nbytes for tensor in tensors.values())
            raise RunError(
                f"Flower refused a message with {size / 1e6:.1f} MB of tensors: train fewer, "
                "or raise the limit of any proxy before the server"
            )
        sent = {number: node for number, node in zip(numbers, orders, strict=True) if number}
        replies |= dict.fromkeys(orders.keys() - sent.values(), "Flower refused the message to it")
        deadline = time.monotonic() + self._timeout
        while sent and time.monotonic() < deadline:
            for reply in self._grid.pull_messages(list(sent)):
                replies[sent.pop(reply.metadata.reply_to_message_id)] = _read(reply, answer)
            if sent:
                time.sleep(_POLL_SECONDS)
        return replies


def _read(reply: Message, answer: type[AnyAnswer]) -> tuple[AnyAnswer, Tensors] | str:
    if reply.has_error():
        return f"it failed: {reply.error.reason}"
    try:
        text, tensors = unpack(reply.content)
        return answer.model_validate_json(text), tensors
    except (KeyError, TypeError, ValueError, EOFError) as error:
        return f"its answer can't be read ({describe(error)[:200]})"
