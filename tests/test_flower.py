"""The Flower app: on Flower's real server, and with its two halves joined in this process."""

import json
import os
import shutil
from itertools import chain

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import CLASSES, needs_namespaces, play, read_records, usable

from domainbed_csvpt.cli.flower import QUIET

os.environ |= QUIET  # Flower reads them as it is imported

from flwr.app import Array, Context, Error, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.supercore.task_identity import TaskIdentity
from support import save_clip

from domainbed_csvpt.errors import InputError, RunError
from domainbed_csvpt.federated.flower import client, nodes, server
from domainbed_csvpt.federated.flower.messages import as_tensors
from domainbed_csvpt.model.encoder import Encoder

SITES = ["art", "cartoon", "photo"]


@pytest.fixture
def lay_out(data, clip, tmp_path, csvpt):
    """Writes the sites' folders and the server's file, and simulates the same run."""
    for site in SITES:
        shutil.copytree(data / site, tmp_path / "sites" / site)

    def write(algorithm="DiPrompT", rounds=2, timeout=300, **given):
        shared = usable(algorithm, {"n_context": 4, "domain_words": SITES}, federated=True)
        given = {"backbone": clip, "n_clients": 3} | shared | given
        top = {
            "classes": CLASSES[::-1],
            "algorithm": algorithm,
            "rounds": rounds,
            "timeout": timeout,
        }
        lines = [[f"{k} = {json.dumps(v)}" for k, v in table.items()] for table in (top, given)]
        (tmp_path / "federation.toml").write_text("\n".join([*lines[0], "[hparams]", *lines[1]]))
        sets = [f"--set={k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in given.items()]
        csvpt(
            *("federate", data, "--out", tmp_path / "simulated", "--test-domain", "sketch"),
            *("--algorithm", algorithm, "--rounds", rounds, *sets),
        )
        return tmp_path / "federation.toml"

    return write


def models(folder):
    return [load_file(folder / name / "model.safetensors") for name in ("run", "simulated")]


class Wire:
    """A grid that calls the ClientApp, through Flower's serialisation, and keeps what passed."""

    def __init__(self, folders, tamper=lambda site, message, reply: reply):
        self.contexts = {
            node: Context(1, node, {"data": str(folder)}, RecordDict(), {})
            for node, folder in zip((30, 20, 10), folders, strict=False)
        }
        self.tamper, self.passed, self.replies = tamper, [], {}

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(len(self.passed))
            context = self.contexts[message.metadata.dst_node_id]
            reply = self._carry(client.app(self._carry(message), context))
            site = os.path.basename(context.node_config["data"])
            self.replies[message.metadata.message_id] = self.tamper(site, message, reply)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, ids):
        return [self.replies[i] for i in ids if self.replies[i] is not None]

    def _carry(self, message):
        self.passed.append(proto := message_to_proto(message))
        return message_from_proto(proto)


@pytest.fixture
def wire(tmp_path, monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr(nodes, "_POLL_SECONDS", 0.01)
    return lambda *tamper: Wire([tmp_path / "sites" / site for site in SITES], *tamper)


@needs_namespaces
@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="ssh-keygen is not installed")
def test_flowers_server_and_three_clients_end_with_the_simulations_prompts(
    lay_out, csvpt, data, tmp_path
):
    lay_out()
    log = play("flower", tmp_path)
    assert (tmp_path / "run/done").exists(), log[-6000:]
    torch.testing.assert_close(*models(tmp_path), atol=0, rtol=0)
    assert len(csvpt("predict", tmp_path / "run", data / "sketch").out.splitlines()) == 30
    assert "seen-domains" in csvpt("report", tmp_path / "run").out


@pytest.mark.parametrize("algorithm", ["DiPrompT", "PromptFL", "FedCLIP", "CSVPTPlus"])
def test_every_method_equals_its_simulation(algorithm, lay_out, wire, tmp_path):
    server.serve(wire(), lay_out(algorithm, rounds=3, clients_per_round=2))
    torch.testing.assert_close(*models(tmp_path), atol=0, rtol=0)
    real, simulated = (read_records(tmp_path / name)[0] for name in ("run", "simulated"))
    assert all(real[key] == simulated[key] for key in ("loss", "env1_out_acc", "bytes_up"))


def test_images_features_and_the_query_prompt_are_in_no_message(lay_out, wire, monkeypatch):
    file, grid = lay_out(), wire()
    monkeypatch.setenv("CSVPT_CACHE", str(file.parent / "cache"))
    encode, seen = Encoder.__call__, []
    monkeypatch.setattr(
        Encoder, "__call__", lambda *a: seen.append((a[1], encode(*a))) or seen[-1][1]
    )
    server.serve(grid, file)
    assert sum(len(x) for x, _ in seen) == 90  # once a client

    passed = b"".join(proto.SerializeToString() for proto in grid.passed)
    assert (
        load_file(file.parent / "run/model.safetensors")["text.global"].numpy().tobytes() in passed
    )
    kept = [record for c in grid.contexts.values() for record in c.state.array_records.values()]
    secrets = [
        *chain(*seen),
        *(tensor for record in kept for tensor in as_tensors(record).values()),
    ]
    assert len(secrets) == 2 * len(seen) + 3 * 2  # images, features, and each Q and its average
    for secret in secrets:
        assert not any(row.numpy().tobytes()[:32] in passed for row in secret.flatten(1))
    assert b".png" not in passed
    for proto in grid.passed[1::2]:  # the clients' answers hold nothing else at all
        content = message_from_proto(proto).content
        shapes = {name: array.shape for name, array in content["tensors"].items()}
        assert shapes in ({}, {"text.global": (4, 16), "text.domains": (3, 5, 16)})
        assert set(content) == {"values", "tensors"} and len(str(content["values"])) < 100


def replacing(name, array):
    def change(message, reply):
        reply.content["tensors"][name] = Array(array)
        return reply

    return change


def garble(message, reply):
    reply.content["values"]["json"] = '{"size": "many"}'
    return reply


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (replacing("text.global", np.zeros((4, 15), "f4")), "shape [4, 15]"),
        (replacing("text.global", np.full((4, 16), np.nan, "f4")), "not finite"),
        (garble, "can't be read"),
        (
            lambda message, reply: Message(Error(0, "out of memory"), reply_to=message),
            "out of memory",
        ),
        (lambda message, reply: None, "did not answer in 0.2 seconds"),
    ],
)
def test_a_faulty_client_is_named_and_left_out_of_that_round(
    fault, cause, lay_out, wire, tmp_path, capsys
):
    sent = []

    def tamper(site, message, reply):
        if message.metadata.message_type != "train":
            return reply
        sent.append([as_tensors(m.content["tensors"])["text.global"] for m in (message, reply)])
        return fault(message, reply) if len(sent) == 2 else reply

    server.serve(wire(tamper), lay_out(timeout=0.2))
    [left_out] = read_records(tmp_path / "run")[0]["left_out"]
    assert (left_out["round"], left_out["client"]) == (0, "cartoon") and cause in left_out["cause"]
    assert "client cartoon is dropped" in capsys.readouterr().err
    torch.testing.assert_close(sent[3][0], (sent[0][1] + sent[2][1]) / 2)


def test_a_client_that_goes_away_may_come_back_as_another_node(lay_out, wire, tmp_path):
    trained, away = [], []

    def tamper(site, message, reply):
        trained.extend([site] * (message.metadata.message_type == "train"))
        if len(trained) == 3 and not away:
            away.append(grid.contexts.pop(10))
        if len(trained) == 5:
            grid.contexts[99] = Context(1, 99, away[0].node_config, RecordDict(), {})
        return reply

    server.serve(grid := wire(tamper), lay_out(rounds=3))
    assert trained == [*SITES, *SITES[:2], *SITES]
    assert [x["client"] for x in read_records(tmp_path / "run")[0]["left_out"]] == ["photo"]


def test_a_server_that_lost_every_client_goes_on_when_it_is_run_again(lay_out, wire, tmp_path):
    file = lay_out("PromptFL", timeout=0.2)
    with pytest.raises(RunError, match="no client scored"):
        server.serve(
            wire(lambda _, m, r: None if m.metadata.message_type == "evaluate" else r), file
        )
    server.serve(wire(), file)
    torch.testing.assert_close(*models(tmp_path), atol=0, rtol=0)


def test_mistakes_stop_the_server_before_the_first_round(lay_out, wire, tmp_path):
    file = lay_out(timeout=0.2)
    with pytest.raises(InputError, match="n_clients is 3, but 2"):
        server.serve(Wire([tmp_path / "sites/art"] * 2), file)
    with pytest.raises(InputError, match="two clients have one name"):
        server.serve(Wire([tmp_path / "sites/art"] * 3), file)
    (tmp_path / "sites/photo/red").rename(tmp_path / "sites/photo/Red")
    with pytest.raises(InputError, match="client photo: the model spells 'Red'"):
        server.serve(wire(), file)
    shutil.rmtree(tmp_path / "sites/photo/Red")  # a client may lack a class
    server.serve(wire(), file)


def test_a_client_that_comes_back_with_other_weights_is_left_out(lay_out, wire, tmp_path):
    def swap(site, message, reply):
        assert message.metadata.ttl == 300
        grid.contexts[10].node_config["backbone"] = other
        return reply

    other, grid = save_clip(tmp_path / "other", seed=1), wire()
    push = grid.push_messages

    def push_and_swap(messages):
        numbers, grid.tamper = push(messages), swap
        return numbers

    def answer(message, context, app=client.app):
        try:
            return app(message, context)
        except InputError as error:  # as Flower answers for an app that raises
            return Message(Error(0, str(error)), reply_to=message)

    grid.push_messages = push_and_swap
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "app", answer)
        server.serve(grid, lay_out("PromptFL"))
    [*_, fault] = read_records(tmp_path / "run")[0]["left_out"]
    assert fault["client"] == "photo" and "other weights" in fault["cause"]


def test_messages_that_are_too_large_go_one_by_one_or_stop_the_run_in_words(
    lay_out, wire, tmp_path
):
    file, grid = lay_out("PromptFL"), wire()
    push = grid.push_messages
    grid.push_messages = lambda messages: push(messages) if len(messages) == 1 else []
    server.serve(grid, file)
    torch.testing.assert_close(*models(tmp_path), atol=0, rtol=0)
    shutil.rmtree(tmp_path / "run")
    grid.push_messages = lambda messages: []
    with pytest.raises(RunError, match="Flower refused a message"):
        server.serve(grid, file)
