"""Every algorithm goes through the commands that a user of their own folder runs."""

import json

import onnxruntime
import pytest
import torch
from PIL import Image
from support import CLASSES
from torchvision.transforms import functional as TF

from domainbed_csvpt.methods.registry import built_in


@pytest.mark.parametrize("algorithm", built_in())
def test_it_is_trained_predicts_is_checked_and_is_exported(algorithm, csvpt, data, clip, tmp_path):
    run, images, is_central = tmp_path / "run", data / "art", built_in()[algorithm].centralised
    given = ["--algorithm", algorithm, "--test-domain", "art", "--set", f"backbone={clip}"]
    given += ["--set", "batch_size=4", "--set", "precision=fp32"]
    if is_central:
        trained = csvpt("fit", data, "--out", run, "--steps", 3, *given)
    else:
        trained = csvpt("federate", data, "--out", run, "--rounds", 1, "--set=n_clients=6", *given)
    assert "running on " in trained.err

    def predicted(model):
        answers = [*map(json.loads, csvpt("predict", model, images, "--json").out.splitlines())]
        rows = [[answer["probabilities"][name] for name in CLASSES] for answer in answers]
        return [answer["path"] for answer in answers], torch.tensor(rows)

    paths, probabilities = predicted(run)
    assert len(paths) == 30 and probabilities.std(0).min() > 0
    if is_central:
        assert json.loads(csvpt("check", run, images, "--json").out)["images"] == 30
    else:  # a server never sees the training images
        assert "summary of its training images" in csvpt("check", run, images, status=2).err

    csvpt("export", run, "--out", tmp_path / "shipped")
    torch.testing.assert_close(predicted(tmp_path / "shipped")[1], probabilities)
    csvpt("export", run, "--out", tmp_path / "model.onnx")
    x = torch.stack([TF.to_tensor(TF.resize(Image.open(path), [32, 32])) for path in paths])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits = torch.from_numpy(session.run(["logits"], {"images": x.numpy()})[0])
    torch.testing.assert_close(logits.softmax(1), probabilities, atol=1e-4, rtol=0)
