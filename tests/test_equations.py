import copy
import pickle

import open_clip
import pytest
import torch
from naive import naive_features
from support import IMAGENET, VARIANTS, new_method, randomise, tiny_clip, tiny_timm
from torch.testing import assert_close
from torchvision.transforms.functional import normalize

from domainbed_csvpt import add_prompts

LIBRARIES = {
    "open_clip": lambda: tiny_clip().visual,
    "timm": tiny_timm,
    "timm with registers": lambda: tiny_timm(reg_tokens=2, init_values=0.5),
}


def images(n=3):
    return torch.rand(n, 3, 32, 32, generator=torch.Generator().manual_seed(1))


def assert_same_with_gradients(ours, expected, parameters, tolerance=1e-5):
    assert_close(ours, expected, atol=tolerance, rtol=1e-5)
    direction = torch.randn(ours.shape, generator=torch.Generator().manual_seed(2))
    gradients = [torch.autograd.grad(out, parameters, direction) for out in (ours, expected)]
    for found, wanted in zip(*gradients, strict=True):
        assert wanted.abs().max() > 1e-3
        assert (found - wanted).abs().max() <= tolerance * max(1, wanted.abs().max())


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_hooks_compute_the_papers_equations(variant, library):
    model, untouched = LIBRARIES[library](), LIBRARIES[library]()
    prompts = randomise(add_prompts(model, variant, n_prompts=3).prompts)
    expected = naive_features(untouched, images(), prompts.common, prompts.generator)
    assert_same_with_gradients(model(images()), expected, list(prompts.parameters()))


@pytest.mark.parametrize("reference", [True, False], ids=["reference", "fast"])
@pytest.mark.parametrize("library", ["open_clip", "timm with registers"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_method_computes_the_equations_on_the_backbones_own_normalisation(
    variant, library, reference, clip, timm_vit
):
    name, mean, std = clip, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
    if library != "open_clip":
        name, mean, std = timm_vit, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    model = randomise(new_method(variant, name, "abcd", n_prompts=3, reference=reference).model)
    features = naive_features(
        LIBRARIES[library](),
        normalize(images(), mean, std),
        model.prompts.common,
        model.prompts.generator,
    )
    expected = features @ model.head.weight.T + model.head.bias
    ours = model(normalize(images(), *IMAGENET))
    assert_same_with_gradients(ours, expected, list(model.parameters()))


@pytest.mark.parametrize(
    ("variant", "shapes"),
    [
        ("CSVPT", {"common": (3, 10, 32), "generator": (3, 10, 17)}),
        ("VPT", {"common": (3, 10, 32)}),
        ("SVPT", {"generator": (3, 10, 17)}),
        ("CSVPTShallow", {"common": (1, 10, 32), "generator": (1, 10, 17)}),
        ("VPTShallow", {"common": (1, 10, 32)}),
        ("SVPTShallow", {"generator": (1, 10, 17)}),
    ],
)
def test_a_variant_trains_its_own_tensors_and_no_others(variant, shapes):
    visual = tiny_clip().visual
    add_prompts(visual, variant)
    trained = {name: p.shape for name, p in visual.named_parameters() if p.requires_grad}
    assert trained == {f"prompts.{name}": shape for name, shape in shapes.items()}


def test_initial_values():
    def start(variant, init):
        return add_prompts(tiny_clip().visual, variant, prompt_init=init).prompts

    def spans(tensor, bound):
        return 0.9 * bound < -tensor.min() <= bound and 0.9 * bound < tensor.max() <= bound

    stable, paper = start("CSVPT", "stable"), start("CSVPT", "paper")
    assert spans(stable.common, (6 / (3 * 8 * 8 + 32)) ** 0.5)
    assert not stable.generator.any()
    assert not paper.common.any()
    assert spans(paper.generator, 17**-0.5)
    assert spans(start("SVPT", "stable").generator, 1e-4 * 17**-0.5)
    assert spans(start("SVPTShallow", "stable").generator, 0.1 * 17**-0.5)


@pytest.mark.parametrize("variant", ["SVPT", "SVPTShallow"])
def test_without_p_the_prompts_start_as_copies_of_evenly_spaced_patches(variant):
    prompts = add_prompts(tiny_timm(reg_tokens=2), variant, n_prompts=4).prompts
    tokens = torch.randn(2, 3 + 16, 32)
    for block in prompts.placement.blocks:
        assert torch.equal(prompts(tokens, block), tokens[:, 3:][:, [2, 6, 10, 14]])


@pytest.mark.parametrize("variant", ["VPTShallow", "CSVPTShallow"])
def test_a_shallow_p_starts_near_a_grey_images_patches(variant):
    visual = tiny_clip(patch_dropout=0.5).visual.train()
    # The patch embedding has no bias, so a grey image's tokens are its positions.
    expected = visual.ln_pre(visual.positional_embedding[1:][[2, 6, 10, 14]])
    with add_prompts(visual, variant, n_prompts=4) as patch:
        noise = patch.prompts(torch.randn(1, 17, 32), 0) - expected
    assert 0 < noise.abs().max() <= (6 / (3 * 8 * 8 + 32)) ** 0.5
    assert visual.patch_dropout.training


@pytest.mark.parametrize("library", LIBRARIES)
def test_with_the_hooks_removed_the_model_is_the_librarys_again(library):
    model, untouched = LIBRARIES[library]().train(), LIBRARIES[library]()
    with add_prompts(model):
        assert not torch.allclose(model(images()), untouched(images()), atol=1e-3)
    assert all(module.training for module in model.modules())
    assert torch.equal(model.eval()(images()), untouched(images()))
    assert list(model.state_dict()) == list(untouched.state_dict())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_patched_model_has_prompts_of_its_own(duplicate):
    model = tiny_clip().visual
    add_prompts(model)
    before, twin = model(images()), duplicate(model)
    assert torch.equal(twin(images()), before)
    randomise(twin.prompts)
    assert not torch.allclose(twin(images()), before, atol=1e-3)
    assert torch.equal(model(images()), before)


def test_patch_dropout_stays_off_in_training_mode():
    model = tiny_clip(patch_dropout=0.5).visual
    add_prompts(model)
    expected = model(images())
    assert torch.equal(model.train()(images()), expected)


def test_prompts_are_not_added_twice():
    model = tiny_timm()
    add_prompts(model)
    with pytest.raises(ValueError, match="has prompts already"):
        add_prompts(model)
