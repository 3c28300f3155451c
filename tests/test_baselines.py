"""Stock algorithms on our backbones, and MIRO."""

import json
import math

import open_clip
import pytest
import torch
from support import (
    CLASSES,
    HAS_DOMAINBED,
    IMAGENET,
    configured,
    make_job,
    needs_domainbed,
    outcomes,
    randomise,
    read_records,
    save_timm,
    stock_train,
    stop_after_two_checkpoints,
    tiny_clip,
)
from torch.nn import functional as F
from torchvision.transforms.functional import normalize

from domainbed_csvpt.backbones import load_backbone, shared_backbone
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.methods.miro import MIRO, compared_blocks, regulariser

CANNOT = {"ARM": "fourth channel", "URM": "own networks", "Fishr": "backpack"}
if not torch.cuda.is_available():
    CANNOT |= {"TRM": "CUDA", "RDM": "CUDA"}
STOCK = ["none"]
if HAS_DOMAINBED:
    from domainbed import algorithms, hparams_registry

    from domainbed_csvpt.sweep.execution import run_job

    STOCK = [n for n in algorithms.ALGORITHMS if not hasattr(vars(algorithms)[n], "csvpt_name")]


def build(name, **given):
    hparams = hparams_registry.default_hparams(name, "PACS") | given
    return algorithms.get_algorithm_class(name)((3, 32, 32), 3, 3, hparams)


@needs_domainbed
@pytest.mark.parametrize("name", [name for name in STOCK if name not in CANNOT])
def test_a_stock_algorithm_fine_tunes_its_own_copy_of_the_backbone(name, clip):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # At its default tau of 1, SANDMask masks every gradient of any network.
    algorithm = build(name, backbone=clip, precision="fp32", linear_steps=0, tau=0.2).to(device)
    batch = torch.randn(3, 6, 3, 32, 32, device=device), torch.arange(6, device=device) % 3
    for _ in range(3):
        values = algorithm.update([(x, batch[1]) for x in batch[0]])
        assert all(map(math.isfinite, values.values()))
    assert algorithm.eval().predict(batch[0][0]).shape == (6, 3)
    published = tiny_clip().visual.conv1.weight
    tuned = [v for k, v in algorithm.state_dict().items() if k.endswith("vit.conv1.weight")]
    assert 0 < (tuned[0].cpu() - published).abs().max() < 0.02
    assert torch.equal(shared_backbone(clip, None).model.conv1.weight, published)


@needs_domainbed
@pytest.mark.parametrize(("name", "reason"), CANNOT.items())
def test_a_stock_algorithm_that_cannot_says_why(name, reason, clip):
    with pytest.raises((InputError, AssertionError), match=reason):  # Fishr says so itself
        build(name, backbone=clip)


@needs_domainbed
def test_the_featurizer_is_the_librarys_model_under_its_own_normalisation(clip):
    featurizer = build("ERM", backbone=clip, precision="fp32", vit_dropout=0.0).featurizer.train()
    pixels = torch.rand(2, 3, 32, 32)
    own = normalize(pixels, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    torch.testing.assert_close(featurizer(normalize(pixels, *IMAGENET)), tiny_clip().visual(own))


@needs_domainbed
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"backbone": "clip_b16"}, "unknown backbone"),
        ({"mmd_gama": 1}, "did you mean 'mmd_gamma'"),
        ({"mmd_gamma": "1"}, "should be a number"),
        ({"precision": "fp16"}, "loss scaling"),
    ],
)
def test_a_baselines_bad_setting_is_refused(given, message, clip):
    with pytest.raises(InputError, match=message):
        build("CORAL", **{"backbone": clip} | given)


@needs_domainbed
def test_stock_train_fine_tunes_at_the_backbones_size(data, small, tmp_path):
    stock_train(
        *("--algorithm", "DANN", "--dataset", "PACS", "--data_dir", data.parent, "--steps", 2),
        *("--output_dir", tmp_path, "--hparams", json.dumps(small | {"image_size": 16})),
        *("--hparams_seed", 3),
    )
    saved = torch.load(tmp_path / "model.pkl", weights_only=True)
    assert saved["model_input_shape"] == (3, 16, 16)
    assert saved["model_dict"]["featurizer.vit.positional_embedding"].shape == (5, 32)
    assert read_records(tmp_path)[0]["hparams"]["class_names"] == CLASSES


@needs_domainbed
@pytest.mark.parametrize("name", ["ERM", "ERMPlusPlus", "MIRO"])
def test_fine_tuning_resumes_as_if_unbroken(name, data, small, timm_vit, tmp_path):
    hparams = small | {"backbone": timm_vit, "linear_steps": 1, "lr": 1e-3}
    jobs = [make_job(tmp_path / n, data, name, hparams, checkpoint_freq=2)[0] for n in "ab"]
    stop_after_two_checkpoints(jobs[0])
    assert [run_job(str(job), False).state for job in jobs] == ["done", "done"]
    assert outcomes(jobs[0]) == outcomes(jobs[1])


def test_miros_regulariser_on_a_case_worked_by_hand():
    # Layer 1: variances 1 and 4, differences (1, 2) and (3, 0).
    #   mean(1 + 0, 1 + ln 4, 9 + 0, 0 + ln 4) / 2 = (11 + 2 ln 4) / 8 = 1.7215736
    # Layer 2: both variances 0.1, and no difference. ln 0.1 / 2 = -1.1512925
    b = (torch.tensor([[1, 4], [0.1, 0.1]], dtype=torch.float64) - 1e-5).expm1().log()
    tuned = [torch.tensor([[2.0, 3.0], [4.0, 1.0]]), torch.ones(2, 5, 2)]
    frozen = [torch.ones(2, 2), torch.ones(2, 5, 2)]
    assert regulariser(tuned, frozen, b).item() == pytest.approx(0.5702811, abs=1e-6)


def test_miros_loss_reads_the_patch_embedding_and_every_third_block(tmp_path):
    assert compared_blocks(24) == [6, 12, 18, 24]
    backbone = load_backbone(save_timm(tmp_path / "vit", depth=12))
    given = configured("MIRO", precision="fp32", miro_lambda=0.5)
    miro = MIRO(backbone, CLASSES, given)
    assert [group["lr"] for group in miro.optimizer.param_groups] == [5e-5, 5e-4]
    pixels, y = torch.rand(4, 3, 32, 32), torch.tensor([0, 1, 2, 0])
    x = normalize(pixels, *IMAGENET)
    assert miro.losses(x, y)["penalty"].item() == pytest.approx(5 * math.log(0.1) / 2, abs=1e-5)

    def by_hand(vit):
        patches = vit.patch_embed(normalize(pixels, backbone.mean, backbone.std))
        tokens, layers = vit._pos_embed(patches), [patches]
        for block in vit.blocks:
            layers.append(tokens := block(tokens))
        return vit.norm(tokens)[:, 0], layers[::3]

    randomise(miro, scale=0.02)
    (features, tuned), (_, frozen) = by_hand(miro.model.tower.vit), by_hand(backbone.model)
    expected = F.cross_entropy(miro.model.head(features), y)
    for f, f0, b in zip(tuned, frozen, miro.b, strict=True):
        variance = (1 + b.exp()).log() + 1e-5
        expected = expected + 0.5 * 0.5 * ((f - f0).square() / variance + variance.log()).mean()
    torch.testing.assert_close(miro.losses(x, y)["loss"], expected)
