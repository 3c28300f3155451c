"""The client and server steps, against cases worked by hand and the equations written out."""

import math

import numpy as np
import open_clip
import pytest
import torch
from torch import tensor
from torch.nn import functional as F
from torch.testing import assert_close

from domainbed_csvpt.federated.partition import partition
from domainbed_csvpt.federated.server import fault_in, first_state
from domainbed_csvpt.federated.setup import make_task
from domainbed_csvpt.methods import diprompt
from domainbed_csvpt.methods.diprompt import EnsembleHead
from domainbed_csvpt.methods.registry import find_method
from domainbed_csvpt.methods.rounds import ClientSettings, FederatedTask, Update
from domainbed_csvpt.methods.settings import configure

CLASSES = ["ant", "bee", "cat"]


def serve(algorithm, state, replies, round_=0, rounds=2, **settings):
    method = find_method(algorithm, federated=True)
    task = FederatedTask(method, CLASSES, configure(method, settings, federated=True), rounds, 0)
    updates = [Update({k: tensor(v) for k, v in sent.items()}, size, 0.0) for size, sent in replies]
    state = {name: tensor(values) for name, values in state.items()}
    return task.steps.server_step(task, state, updates, round_)


@pytest.mark.parametrize(
    ("algorithm", "expected"), [("PromptFL", [7, -1]), ("CSVPT", [7, -1]), ("FedCLIP", [6, 0])]
)
def test_the_server_averages_by_size_but_for_fedclip(algorithm, expected):
    replies = [(10, {"x": [4.0, 2.0]}), (30, {"x": [8.0, -2.0]})]
    assert serve(algorithm, {"x": [100.0, 100.0]}, replies)["x"].tolist() == expected


def test_a_domain_prompt_moves_by_its_users_alone_and_its_mean_is_kept():
    state = {"text.global": [0.0], "text.domains": [[1.0]] * 3, "kept.text.domains": [[1.0]] * 3}
    replies = [
        (10, {"text.global": [4.0], "text.domains": [[5.0], [3.0], [1.0]]}),
        (30, {"text.global": [8.0], "text.domains": [[9.0], [1.0], [1.0]]}),
    ]
    first = serve("DiPrompT", state, replies, diprompt_beta=2.0)
    assert first["text.global"].tolist() == [7]
    assert first["text.domains"].tolist() == [[8], [3], [1]]
    # Beta(2, 2) is 6x(1 - x): at 1/6, 3/6 and 5/6, the start and two rounds count 5 : 9 : 5.
    assert_close(first["kept.text.domains"], tensor([[5 + 9 * 8], [5 + 9 * 3], [14]]) / 14)
    replies = [(7, {"text.global": [0.0], "text.domains": [[8.0], [3.0], [20.0]]})]
    second = serve(
        "DiPrompT", {k: v.tolist() for k, v in first.items()}, replies, 1, diprompt_beta=2.0
    )
    assert_close(second["kept.text.domains"], tensor([[5 + 14 * 8], [5 + 14 * 3], [14 + 100]]) / 19)


def test_the_server_keeps_the_average_for_visual_prompts():
    # Beta(0.5, 0.5) is the same at 1/4 and at 3/4.
    before, replies = {"x": [2.0], "kept.x": [2.0]}, [(1, {"x": [6.0]})]
    state = serve("CSVPTPlus", before, replies, rounds=1, averaging=True)
    assert (state["x"], state["kept.x"]) == (6, 4)


def test_the_ensemble_weighs_domains_by_their_best_cosine():
    head = EnsembleHead(2, 2, 2)
    head.start(tensor([[1.0, 0], [0, 1]]), 10)
    head.domains.data = tensor([[[0.6, 0.8], [0, 1]], [[0, -1], [0.8, 0.6]]])
    # For the image (1, 0), the best cosines are 0.6 and 0.8, so w is 3/7 and 4/7.
    z = tensor([[7 + 1.8, 2.4 - 4], [3.2, 7 + 3 + 2.4]]) / 7
    assert_close(head(tensor([[5.0, 0]]))[0], 10 * z[:, 0] / z.norm(dim=1))


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (Update({"x": torch.zeros(2)}, 1, 0.0), None),
        (Update({"x": torch.zeros(1)}, 1, 0.0), "shape [1], not [2]"),
        (Update({"x": tensor([0, math.inf])}, 1, 0.0), "not finite"),
        (Update({"x": torch.zeros(2).long()}, 1, 0.0), "int64"),
        (Update({}, 1, 0.0), "sent the tensors []"),
        (Update({"x": torch.zeros(2)}, -3, 0.0), "-3 images"),
        (Update({"x": torch.zeros(2)}, 1, math.nan), "loss"),
    ],
)
def test_an_unusable_update_is_named(update, cause):
    found = fault_in(update, {"x": torch.zeros(2)})
    assert cause in found if cause else found is None


class Naive:
    """open_clip's own text tower, a sentence at a time, with vectors for its first words."""

    def __init__(self, name):
        place = name.replace("open_clip:", "local-dir:")
        self.model, self.tokenizer = (
            open_clip.create_model(place).eval(),
            open_clip.get_tokenizer(place),
        )
        self.scale = self.model.logit_scale.exp().detach()

    def text(self, sentence, vectors=None):
        vectors = torch.zeros(0, 16) if vectors is None else vectors
        tokens = self.tokenizer(["x " * len(vectors) + sentence])[0]
        x = self.model.token_embedding(tokens)
        x = torch.cat([x[:1], vectors, x[1 + len(vectors) :]]) + self.model.positional_embedding
        x = self.model.ln_final(self.model.transformer(x[None], attn_mask=self.model.attn_mask))[0]
        return F.normalize(x[tokens.argmax()] @ self.model.text_projection, dim=0)

    def cross_entropy(self, feature, label, vectors):
        texts = torch.stack([self.text(f"{name}.", vectors) for name in CLASSES])
        return -(self.scale * texts @ F.normalize(feature, dim=0)).log_softmax(0)[label]


def one_step(algorithm, clip, round_=0, n=6, **given):
    settings = {"backbone": clip, "n_context": 4, "precision": "fp32"} | given
    task = make_task(algorithm, CLASSES, settings, ["art", "photo", "sketch"], rounds=3, seed=0)
    shared = {k: v for k, v in first_state(task).items() if not k.startswith("kept.")}
    torch.manual_seed(1)
    x, y = torch.randn(n, 24), torch.arange(n) % 3
    return shared, x, y, task.steps.client_step(task, shared, {}, [(x, y)], round_)


def test_promptfl_takes_a_step_of_sgd_on_a_cosine_schedule(clip):
    shared, x, y, local = one_step("PromptFL", clip, round_=1, lr=0.01)
    context, naive = shared["text.context"].requires_grad_(), Naive(clip)
    loss = sum(naive.cross_entropy(*sample, context) for sample in zip(x, y, strict=True)) / 6
    assert_close(local.losses[0], loss)
    moved = -0.01 * 0.75 * torch.autograd.grad(loss, context)[0]  # (1 + cos 60°) / 2
    assert_close(local.tensors["text.context"] - context, moved, atol=1e-6, rtol=1e-3)


def test_fedclips_loss_is_symmetric_and_contrastive(clip):
    shared, x, y, local = one_step("FedCLIP", clip)
    naive, (w1, b1, w2, b2) = Naive(clip), shared.values()
    images = F.normalize((torch.tanh(x @ w1.T + b1) @ w2.T + b2).softmax(1) * x, dim=1)
    texts = torch.stack([naive.text(f"a picture of a {CLASSES[label]}") for label in y])
    pairs = naive.scale * images @ texts.T
    assert_close(local.losses[0], -(pairs.log_softmax(0) + pairs.log_softmax(1)).diag().mean() / 2)
    assert (local.tensors["head.first.weight"] - w1).abs().max() == pytest.approx(5e-5, rel=0.01)


def test_diprompts_choice_and_loss_are_the_equations(clip):
    shared, x, y, local = one_step("DiPrompT", clip, diprompt_lambda=0.5)
    naive, names, loss = Naive(clip), ["art", "photo", "sketch"], 0
    assert len(local.choices[0].unique()) > 1
    for feature, label, chosen in zip(x, y, local.choices[0], strict=True):
        asked = [f"{CLASSES[label]} with the domain of {name}." for name in names]
        likeness = torch.stack(
            [naive.text(text, local.private["query"]) @ feature for text in asked]
        )
        assert chosen == likeness.argmax()
        z = [naive.text(f"{CLASSES[label]}.", prompt) for prompt in shared["text.domains"]]
        pull = (z[chosen] @ naive.text(f"a photo of a {asked[chosen]}")).exp()
        push = sum((z[chosen] @ z[i]).exp() for i in range(3) if i != chosen)
        own = naive.cross_entropy(feature, label, shared["text.domains"][chosen])
        loss += naive.cross_entropy(feature, label, shared["text.global"])
        loss += 0.5 * (own - (pull / (pull + push)).log())
    assert_close(local.losses[0], loss / 6)


def test_a_client_changes_only_the_domain_prompt_that_it_chose(clip):
    shared, _, _, local = one_step("DiPrompT", clip, n=1, weight_decay=0.1)
    changed = (local.tensors["text.domains"] != shared["text.domains"]).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == local.choices[0].tolist()


def test_the_query_prompt_is_drawn_to_its_moving_average(clip):
    task = make_task(
        "DiPrompT", CLASSES, {"backbone": clip, "precision": "fp32"}, "ab", rounds=1, seed=0
    )
    torch.manual_seed(0)
    average = 0.02 * torch.randn(16, 16)
    start = {"query": average + 0.02 * torch.randn(16, 16), "average": average}
    query, x, y = diprompt._Query(task, start), torch.randn(6, 24), torch.arange(6) % 3

    def gap():
        return (query._texts(query.private()["query"]) - query._texts(average)).norm()

    before = gap()
    query.update_and_choose(x, y)
    assert_close(query.private()["average"], 0.99 * average + 0.01 * query.private()["query"])
    for _ in range(10):
        query.update_and_choose(x, y)
    assert gap() < 0.8 * before


@pytest.mark.parametrize("split", ["one-domain", "mixed", "equal-classes"])
def test_every_training_image_goes_to_one_client(split):
    random = np.random.default_rng(0)
    pools = {0: random.permutation(120), 2: random.permutation(60), 3: random.permutation(30)}
    settings = ClientSettings(n_clients=7, client_split=split)
    clients = partition(pools, lambda domain: np.arange(120) % 3, settings, 0)
    assert sorted(map(tuple, np.concatenate(clients))) == sorted(
        (d, i) for d in pools for i in pools[d]
    )
    assert list(map(len, clients)) == [30] * 7
    held = [set(rows[:, 0]) for rows in clients]
    assert (
        all(len(h) > 1 for h in held) if split == "mixed" else held == [{0}] * 4 + [{2}] * 2 + [{3}]
    )
    even = all(np.bincount(rows[:, 1] % 3).tolist() == [10] * 3 for rows in clients)
    assert even == (split == "equal-classes")
