"""Exports a model as one ONNX file."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.images import normalise
from ..errors import InputError, RunError, import_extra
from ..model.classifier import Classifier
from .export_folder import load_finished

TOLERANCE = 1e-4
_OPSET = 20  # before it, GELU is several operations, and OpenCV crashes as it joins them
_MAX_BYTES = 2**31  # of a protobuf message


class _Standalone(nn.Module):
    """Takes RGB values from 0 to 1, and returns the logits and any unfamiliarity scores."""

    def __init__(self, model: Classifier, unfamiliarity: nn.Module | None) -> None:
        super().__init__()
        self.model, self.unfamiliarity = model, unfamiliarity

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, logits = self.model._score(normalise(images))
        return (logits,) if self.unfamiliarity is None else (logits, self.unfamiliarity(features))


def load_for_onnx(run: Path) -> tuple[str, Classifier]:
    """Return the run's algorithm and model. Raise now if it can't be exported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it at import
    for name in ("onnx", "onnxruntime", "onnxscript"):
        import_extra(name, "onnx")
    algorithm, model = load_finished(run)
    if sum(p.nbytes for p in model._backbone.model.parameters()) >= _MAX_BYTES:
        raise InputError(f"{model._backbone.name} is over the 2 GB that one ONNX file can hold")
    return algorithm, model


def to_onnx(algorithm: str, model: Classifier) -> tuple[Any, float]:
    """Return the ONNX model, and its logits' largest difference from PyTorch's on random images."""
    unfamiliarity = getattr(model._statistics, "familiar", None)
    standalone = _Standalone(model._merged(), unfamiliarity).eval().requires_grad_(False)
    size = model.image_size
    images = torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = standalone(images)  # this also builds the encoder, which tracing must not do
    with warnings.catch_warnings(action="ignore"):  # they are about the exporter's own internals
        program = torch.onnx.export(
            standalone,
            (images[:2],),
            input_names=["images"],
            output_names=["logits", "unfamiliarity"][: len(expected)],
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
    if ends := model._settings.black_to_white:
        metadata["value_range"] = json.dumps(ends)
    if unfamiliarity is not None:
        metadata["unfamiliar_above"] = str(unfamiliarity.threshold)
    import_extra("onnx", "onnx").helper.set_model_props(proto, metadata)
    outputs = session_of(proto).run(None, {"images": images.numpy()})
    gaps = [float(np.abs(a - b.numpy()).max()) for a, b in zip(outputs, expected, strict=True)]
    # The score is a small distance divided by another, which enlarges rounding errors.
    for gap, values, tolerance in zip(gaps, expected, (TOLERANCE, 1e-2), strict=False):
        if not gap <= tolerance * max(1, values.abs().max()):
            raise RunError(f"onnxruntime differs from PyTorch by {gap:.1e}: nothing is written")
    return proto, gaps[0]


def session_of(proto: Any) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # its default ignores a job's limits
    return runtime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
