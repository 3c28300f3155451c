"""A run's model -> one ONNX file."""

import json
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..data.images import normalise
from ..errors import InputError, RunError, import_extra
from ..files import check_output, write_whole
from ..model.classifier import Classifier
from .loading import load_named

TOLERANCE = 1e-4
_OPSET = 18
_MAX_BYTES = 2**31  # of a protobuf message


class _Standalone(nn.Module):
    """RGB values from 0 to 1, [batch, 3, size, size] -> logits."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(normalise(images))


def export_onnx(run: Path, out: Path) -> tuple[Classifier, float]:
    """Also gives the largest gap between onnxruntime's logits and PyTorch's, on random images."""
    check_output(out)
    onnx, runtime, _ = (
        import_extra(name, "onnx") for name in ("onnx", "onnxruntime", "onnxscript")
    )
    algorithm, model = load_named(run, precision="fp32")
    if sum(p.nbytes for p in model._backbone.model.parameters()) >= _MAX_BYTES:
        raise InputError(f"{model._backbone.name} is over the 2 GB that one ONNX file can hold")
    size, standalone = model.image_size, _Standalone(model._merged()).eval().requires_grad_(False)
    images = torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = standalone(images).numpy()  # this also builds the encoder, which tracing must not
    with warnings.catch_warnings(action="ignore"):  # they are about the exporter's own internals
        program = torch.onnx.export(
            standalone,
            (images[:2],),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch", max=2**20)},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    metadata = {
        "classes": json.dumps(model.classes),
        "image_size": str(size),
        "algorithm": algorithm,
        "input": "RGB from 0 to 1, resized to a square with Pillow's bilinear filter, no crop",
    }
    if model._settings.bit_depth:
        metadata["bit_depth"] = str(model._settings.bit_depth)
    onnx.helper.set_model_props(proto, metadata)
    content = proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    gap = float(np.abs(session.run(None, {"images": images.numpy()})[0] - expected).max())
    if not gap <= TOLERANCE * max(1, np.abs(expected).max()):
        raise RunError(
            f"onnxruntime's logits differ from PyTorch's by {gap:.1e}: nothing is written"
        )
    write_whole(out, content)
    return model, gap
