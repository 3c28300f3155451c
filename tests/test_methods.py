import copy
import os
from pathlib import Path

import pytest
import torch
from support import (
    ALGORITHMS,
    DINO,
    TRAINED,
    new_method,
    randomise,
    save_clip,
    save_timm,
)
from torch.testing import assert_close

from domainbed_csvpt import fit, load
from domainbed_csvpt.backbones import load_backbone
from domainbed_csvpt.cli.demo_shapes import draw_shapes
from domainbed_csvpt.config import EVAL_BATCH_SIZE, Settings
from domainbed_csvpt.data.decoding import open_image
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.data.images import Plane, normalise, to_floats
from domainbed_csvpt.hardware import resolve_precision
from domainbed_csvpt.methods.registry import find_method
from domainbed_csvpt.methods.settings import configure
from domainbed_csvpt.model.encoder import _should_compile
from domainbed_csvpt.training.state import capture, restore


def build(algorithm, backbone, **settings):
    return new_method(algorithm, backbone, n_prompts=3, **settings)


def batch(n=6):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(n, 3, 32, 32, generator=generator), torch.arange(n) % 3


@pytest.mark.parametrize("reference", [True, False])
@pytest.mark.parametrize("algorithm", TRAINED)
def test_training_changes_every_trained_tensor_and_not_the_backbone(algorithm, reference, clip):
    method = build(algorithm, clip, reference=reference, weight_decay=0.1).train()
    before = copy.deepcopy(method.state_dict())
    x, y = batch()
    for shift in (0, 0, 1, 2, 0, 1):  # one batch alone may hold a gate shut
        method.update([(x, y.roll(shift))])
    same = {k for k, v in method.state_dict().items() if torch.equal(before[k], v)}
    assert same <= {"model.head.scale"}
    assert_close(
        method.backbone.model.state_dict(), load_backbone(clip).model.state_dict(), atol=0, rtol=0
    )
    fresh = build(algorithm, clip, reference=reference)
    fresh.load_state_dict(method.state_dict())
    assert torch.equal(fresh.predict(batch()[0]), method.predict(batch()[0]))


@pytest.mark.parametrize(
    ("algorithm", "given", "common", "generator", "head"),
    [
        ("CSVPT", {}, 1, 0.1, 10),
        (
            "CSVPT",
            {"generator_lr_scale": 0.25, "common_lr_scale": 2, "head_lr_scale": 1},
            2,
            0.25,
            1,
        ),
        ("VPT", {}, 1, None, 10),
        ("VPT", {"lr": 3e-4}, 1, None, 10),
        ("VPT", {"lr": 5e-3}, 1, None, 2),
        ("VPT", {"lr": 2e-2}, 1, None, 1),
        ("CSVPTShallow", {"prompt_init": "paper"}, 1, 0.1, 1),
        ("SVPT", {}, None, 3, 10),
        ("CSVPTShallow", {}, 50, 3, 10),
        ("VPTShallow", {}, 50, None, 10),
        ("SVPTShallow", {}, None, 3, 10),
    ],
)
def test_each_part_learns_at_its_own_rate(algorithm, given, common, generator, head, clip):
    method = build(algorithm, clip, **given)
    before = copy.deepcopy(randomise(method).model.state_dict())
    method.update([batch()])
    # Adam's first step moves a value by the learning rate.
    moved = {k: (v - before[k]).abs().max().item() for k, v in method.model.state_dict().items()}
    scales, lr = {"prompts.common": common, "prompts.generator": generator}, given.get("lr", 1e-3)
    assert moved == pytest.approx({k: lr * scales.get(k, head) for k in moved}, rel=5e-3)


def test_a_subclass_with_defaults_of_its_own_keeps_the_variants_start():
    class Mine(find_method("SVPT")):
        defaults = {"generator_lr_scale": 0.5}

    settings = configure(Mine, {})
    assert (settings.prompt_init, settings.generator_lr_scale) == ("tokens", 0.5)
    assert Mine.earlier_defaults({}).keys() == {"prompt_init", "head_lr_scale", "common_lr_scale"}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_prediction_does_not_depend_on_the_batch_or_the_mode(algorithm, tmp_path):
    method = randomise(build(algorithm, save_clip(tmp_path, patch_dropout=0.5)))
    x, _ = batch()
    together = method.train().predict(x)
    assert_close(torch.cat([method.eval().predict(image[None]) for image in x]), together)
    assert not torch.allclose(together[0], together[1], atol=1e-3)


@pytest.mark.parametrize("algorithm", ["CSVPT", "CSVPTShallow"])
def test_a_backbone_that_averages_its_tokens_never_averages_prompts(algorithm, tmp_path):
    backbone = save_timm(tmp_path / "vit", global_pool="avg")
    fast, hooked = (randomise(build(algorithm, backbone, reference=r)) for r in (False, True))
    assert_close(fast.predict(batch()[0]), hooked.predict(batch()[0]))


@pytest.mark.parametrize("reference", [True, False])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_stay_near_fp32_and_trained_tensors_stay_in_fp32(precision, reference, clip):
    exact = randomise(build("CSVPT", clip))
    method = randomise(build("CSVPT", clip, precision=precision, reference=reference))
    error = (method.predict(batch()[0]) - exact.predict(batch()[0])).abs().max()
    assert 1e-5 < error < 0.1
    ours, wanted = (
        [float(m.update([batch()])["loss"]) for _ in range(25)] for m in (method, exact)
    )
    assert ours[0] - ours[-1] == pytest.approx(wanted[0] - wanted[-1], rel=0.15)
    assert {tensor.dtype for tensor in method.state_dict().values()} == {torch.float32}
    assert method.scaler.is_enabled() == (precision == "fp16")


@pytest.mark.parametrize(
    ("device", "native_bf16", "capability", "expected"),
    [
        ("cpu", True, None, "bf16"),
        ("cpu", False, None, "fp32"),
        ("cuda", True, (9, 0), "bf16"),
        ("cuda", False, (7, 5), "fp16"),
        ("cuda", False, (6, 1), "fp32"),
        ("mps", False, None, "fp32"),
    ],
)
def test_auto_takes_bf16_only_where_it_is_native(
    device, native_bf16, capability, expected, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native_bf16}, False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(
        torch.cuda,
        "is_bf16_supported",
        lambda including_emulation=True: native_bf16 or including_emulation,
    )
    assert resolve_precision("auto", torch.device(device)) == expected


def test_a_run_goes_on_where_auto_precision_comes_out_otherwise(clip):
    begun, resumed = build("CSVPT", clip), build("CSVPT", clip, precision="fp16")
    begun.update([batch()])
    restore(resumed, capture(begun), torch.device("cpu"), lambda: resumed.update([batch()]))
    assert_close(resumed.state_dict(), begun.state_dict(), atol=0, rtol=0)


def test_a_model_first_used_in_inference_mode_can_still_be_trained(clip):
    method = build("CSVPT", clip)
    with torch.inference_mode():
        method.predict(batch()[0])
    method.update([batch()])
    assert method.model.head.weight.any()


def test_no_tensor_is_left_on_the_cpu_when_a_model_moves(clip):
    # The meta device refuses to mix with the CPU, as an accelerator does.
    for reference in (True, False):
        model = build("CSVPT", clip, reference=reference).model
        on_cpu = model(batch()[0])
        assert copy.deepcopy(model).to("meta")(batch()[0].to("meta")).is_meta
        assert torch.equal(model(batch()[0]), on_cpu)


def test_compiled_outputs_and_gradients_equal_the_reference(clip):
    x, y = batch(EVAL_BATCH_SIZE)
    results = []
    for settings in ({"compile": True}, {"reference": True}):
        method = randomise(build("CSVPT", clip, **settings))
        logits = method.predict(x)
        loss = torch.nn.functional.cross_entropy(logits, y)
        results.append((logits, torch.autograd.grad(loss, list(method.parameters()))))
        assert (method.model._encoder._compiled is not None) == ("compile" in settings)
    assert_close(*results, atol=1e-5, rtol=1e-5)


def test_auto_compiles_only_a_run_known_to_be_long():
    backbone = load_backbone(f"hf:{DINO}")
    decisions = [
        _should_compile(
            backbone,
            Settings(batch_size=16, n_source_domains=3, total_steps=steps, precision=precision),
            torch.device("cpu"),
            0,
        )
        for steps, precision in ((None, "bf16"), (100, "bf16"), (5001, "fp32"), (5001, "bf16"))
    ]
    assert decisions == [False, False, False, True]


def test_csvpt_learns_on_a_pretrained_backbone(tmp_path):
    draw_shapes(tmp_path / "shapes", per_class=6)
    settings = {"backbone": f"hf:{DINO}", "image_size": 84, "batch_size": 3, "n_prompts": 4}
    model = fit(tmp_path / "shapes", tmp_path / "run", steps=30, **settings)
    draw_shapes(tmp_path / "new", per_class=3, seed=1)
    x, y = tensors(tmp_path / "new", 84)
    with torch.no_grad():
        assert (model(x).argmax(1) == y).float().mean() > 0.8  # chance is 0.2


@pytest.mark.skipif("CSVPT_TEST_DATA" not in os.environ, reason="CSVPT_TEST_DATA is not set")
def test_a_probe_on_real_images_carries_over_to_an_unseen_domain(tmp_path):
    sample = Path(os.environ["CSVPT_TEST_DATA"], "PACS").absolute()
    for role, domain in (("seen", "art_painting"), ("unseen", "photo")):
        (tmp_path / role).mkdir()
        (tmp_path / role / domain).symlink_to(sample / domain)
    settings = {"backbone": f"hf:{DINO}", "image_size": 84, "data_augmentation": False}
    fit(tmp_path / "seen", tmp_path / "run", algorithm="LinearProbe", steps=200, **settings)
    x, y = tensors(tmp_path / "unseen", 84)
    with torch.no_grad():
        assert (load(tmp_path / "run")(x).argmax(1) == y).float().mean() > 0.6  # chance is 0.14


def tensors(folder, size):
    domains, _ = read_domains(folder)
    images = [open_image(path) for domain in domains for path in domain.paths]
    pixels = torch.stack([torch.tensor(Plane(size).of(image)["pixels"]) for image in images])
    return normalise(to_floats(pixels)), torch.cat([torch.tensor(d.labels) for d in domains])
