"""What a user's method is given, and how its mistakes are caught."""

import math
from pathlib import Path

import open_clip
import pytest
import torch
from support import (
    CLASSES,
    ROOT,
    fit_any,
    new_method,
    randomise,
    read_records,
    save_timm,
    tiny_clip,
)
from test_own_methods import install  # noqa: F401
from torch.nn import functional as F
from torch.testing import assert_close

from domainbed_csvpt import fit, load
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.features.embedding import Embedder
from domainbed_csvpt.methods.registry import find_method

HEADER = "import torch\nfrom torch import nn\nfrom domainbed_csvpt import Method\n"
IMAGES = torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(6) % 3


@pytest.fixture
def fit_mine(install, data, small):  # noqa: F811
    def run(body, base="Method", steps=4, **given):
        install(mine=f"{HEADER}class Mine({base}):\n{body}")
        return fit_any(data, "run", algorithm="Mine", steps=steps, **small | given)

    return run


def head(layers, forward="return self.a(x)"):
    return f"""
    def make_head(self, n, k):
        class Head(nn.Module):
            def __init__(self):
                super().__init__()
                {layers}
            def forward(self, x):
                {forward}
        return Head()
"""


ADDED_LAYER = """
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.extra = nn.Linear(24, 24, bias=False)
        nn.init.eye_(self.extra.weight)
    def predict(self, x):
        return self.model.head(self.extra(self.features(x)))
"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("    def features(self, x): return -super().features(x)", "would not give the logits"),
        (ADDED_LAYER, "would not give the logits"),
        (head("self.a, self.b = nn.Linear(n, k), torch.randn(n)", "return self.a(x * self.b)"),
         "would not give the logits"),
        (head("self.a = nn.Linear(n, k + 1)"), "one output for each class"),
        (head("self.a = nn.Identity()"), "at least one nn.Parameter"),
        ("    def losses(self, x, y): return {'ce': self.predict(x).sum()}", "should return"),
        ("    def losses(self, x, y): return self.predict(x).sum(1)", "take the mean"),
        ("    def __init__(self, shape, classes, domains, hparams): ...", "subclass its Algorithm"),
    ],
    ids=range(8),
)  # fmt: skip
def test_a_mistake_is_named_before_the_training_is_paid_for(body, message, fit_mine):
    with pytest.raises(InputError, match=message):
        fit_mine(body, steps=10**6, checkpoint_freq=10**6)
    assert not Path("run/model.json").exists()


@pytest.mark.parametrize(
    "body",
    [
        head("self.a = nn.LazyLinear(k)"),
        head("self.a = nn.Parameter(torch.randn(k, n).T)", "return x @ self.a"),
        head("self.a = self.b = nn.Linear(n, k)", "return self.a(x) + self.b(-x).relu()"),
        "    def losses(self, x, y): return nn.functional.cross_entropy(self.predict(x), y)",
    ],
    ids=["lazy", "not contiguous", "tied", "bare loss"],
)
def test_unusual_heads_and_losses_train_and_export(body, fit_mine, csvpt):
    model = fit_mine(body, steps=40, checkpoint_freq=20, lr=0.02)
    records = read_records(Path("run"))
    assert records[-1]["loss"] < records[0]["loss"]
    csvpt("export", "run", "--out", "shipped")
    assert_close(load("shipped")(IMAGES), model(IMAGES))


@pytest.mark.parametrize("mix", [{"blend": 0.5}, {"averaging": True}])
def test_a_subclass_that_calls_predict_trains_as_csvpt_does_under_a_mix(mix, fit_mine, data, small):
    body = """
    def update(self, minibatches, unlabeled=None):
        x, y = map(torch.cat, zip(*minibatches))
        self.optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(self.predict(x), y)).backward()
        self.optimizer.step()
        return {"loss": loss.detach()}
"""
    mine = fit_mine(body, 'Method.named("CSVPT")', **mix)
    assert mine.head.weight.any()
    assert_close(mine.state_dict(), fit(data, "ours", steps=4, **small | mix).state_dict())


def test_it_is_told_its_classes_and_domains_and_a_head_may_depend_on_them(fit_mine):
    body = """
    def make_head(self, n, k):
        assert self.classes == self.text_tower.words == ["blue", "green", "red"]
        return nn.Sequential(nn.Linear(n, self.n_domains), nn.Linear(self.n_domains, k))
    def losses(self, x, y, domains):
        assert domains.tolist() == [0] * 4 + [1] * 4 + [2] * 4
        return super().losses(x, y)
"""
    assert fit_mine(body, test_domain="art").head[0].out_features == 3


def test_a_generator_of_ones_own_replaces_w(fit_mine):
    body = """
    def make_generator(self, n_tokens, width, n_prompts):
        return nn.Conv1d(n_tokens, n_prompts, 1, bias=False)
"""
    mine = fit_mine(body, 'Method.named("CSVPT")', lr=0.05)
    state = mine.state_dict()
    layers = [state.pop(f"prompts.generator.{i}.weight")[..., 0] for i in range(3)]
    ours = new_method("CSVPT", mine._settings.backbone, n_prompts=3, reference=True).model
    ours.load_state_dict(state | {"prompts.generator": torch.stack(layers)})
    assert_close(mine(IMAGES), ours(IMAGES), atol=1e-5, rtol=0)


def test_the_group_dro_example_weights_the_worst_domain_up(install, clip):  # noqa: F811
    install(dro=(text := (ROOT / "examples/group_dro.py").read_text()))
    assert len(text.splitlines()) < 40
    plain = randomise(new_method("CSVPT", clip, dro_step=1.0))
    settings = new_method("RobustCSVPT", clip, dro_step=1.0).settings.changed(n_source_domains=2)
    method = find_method("RobustCSVPT")(plain.backbone, "abc", settings)
    method.model.load_state_dict(plain.model.state_dict())
    minibatches = [(IMAGES[:2], LABELS[:2]), (IMAGES[2:], LABELS[2:])]
    by_domain = torch.stack([F.cross_entropy(plain.predict(x), y) for x, y in minibatches])
    assert_close(method.update(minibatches)["loss"], by_domain @ by_domain.softmax(0))


def test_coop_takes_the_steps_of_sgd_through_open_clips_own_text_tower(clip):
    method = new_method("CoOp", clip, CLASSES, n_context=2, total_steps=3, lr=0.05)
    library, context = tiny_clip(), method.context.detach().clone().requires_grad_()
    tokens = open_clip.tokenize([f"a a {name}." for name in CLASSES], 40)
    library.token_embedding.register_forward_hook(
        lambda _, __, x: torch.cat([x[:, :1], context.expand(3, -1, -1), x[:, 3:]], 1)
    )
    x, optimizer = torch.randn(6, 24), torch.optim.SGD([context], momentum=0.9)

    def logits():
        texts = library.encode_text(tokens, normalize=True)
        return library.logit_scale.exp() * F.normalize(x, dim=1) @ texts.T

    for lr in (1e-5, *(0.05 * (1 + math.cos(math.pi * step / 3)) / 2 for step in (1, 2))):
        method.update([(x, LABELS)])
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        F.cross_entropy(logits(), LABELS).backward()
        optimizer.step()
    assert_close(method.eval().predict(x), logits(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("algorithm", ["CSVPT", "CSVPTShallow"])
def test_p_and_w_start_apart(algorithm, clip):
    prompts = new_method(
        algorithm, clip, common_init_scale=0.0, generator_init_scale=0.01
    ).model.prompts
    assert not prompts.common.any()
    assert 0.009 < prompts.generator.abs().max() * math.sqrt(17) <= 0.01


def test_the_head_can_read_the_class_token_before_the_projection(data, small, tmp_path):
    model = fit(data, tmp_path / "run", steps=2, head_input="class_token", **small)
    usual = new_method("CSVPT", small["backbone"], n_prompts=3).model
    usual.prompts.load_state_dict(model.prompts.state_dict())
    assert model.head.in_features == 32
    assert Embedder(model).function != Embedder(usual).function  # so they share no cached features
    assert_close(model.features(IMAGES) @ tiny_clip().visual.proj, usual.features(IMAGES))
    pooled = save_timm(tmp_path / "vit", class_token=False, global_pool="avg")
    with pytest.raises(InputError, match="reads no class token"):
        fit(data, tmp_path / "b", head_input="class_token", **small | {"backbone": pooled})


def test_fit_gives_zero_shot_one_step_and_still_knows_an_older_run(
    data, small, tmp_path, monkeypatch
):
    monkeypatch.setattr("domainbed_csvpt.training.fitting.STEPS", 3)
    for name, steps, last in (("new", None, 0), ("old", 3, 2), ("old", None, 2)):
        fit_any(data, tmp_path / name, algorithm="ZeroShot", steps=steps, **small)
        assert read_records(tmp_path / name)[-1]["step"] == last
