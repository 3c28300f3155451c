"""Quantises an ONNX model to 8 bits with onnxruntime's tools, and checks it on a user's images."""

import copy
from collections.abc import Iterator
from functools import partial
from itertools import chain, compress, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any, NamedTuple

import numpy as np

from ..data.copies import distinct, is_blank, sketches_of
from ..data.images import THUMBNAIL, Plane
from ..display import progress_bar
from ..errors import InputError, import_extra
from ..model.classifier import Classifier
from ..model.predicting import decoded_batches, images_at, readable_images
from .export_onnx import session_of

LEAST_AGREEMENT = 0.98
_LEAST_IMAGES = 20
_MOST_ALIKE = 0.95  # of the images, that may have one label
_BATCH_SIZE = 16
_TIMINGS = 3


class Quantised(NamedTuple):
    proto: Any
    scheme: str
    agreement: float  # the share of images that get the float model's label
    flag_agreement: float | None  # the same, for being called unfamiliar
    seconds: float  # for each image
    float_seconds: float


class CheckImages:
    """The images that a quantised model is checked on. They are read again for each pass."""

    def __init__(self, place: Path, model: Classifier) -> None:
        self._place, self._model = place, model
        sketches = np.concatenate([sketches_of(pixels) for pixels in self._read(THUMBNAIL)])
        self._is_used = np.isin(range(len(sketches)), distinct(sketches)) & ~is_blank(sketches)
        self.count = int(self._is_used.sum())
        if self.count < _LEAST_IMAGES:
            raise InputError(
                f"--int8 needs at least {_LEAST_IMAGES} images to check the labels on, "
                f"and {place} has {self.count} without copies and blank frames"
            )

    def _read(self, plane: Plane) -> Iterator[np.ndarray]:
        for batch in decoded_batches(iter(images_at(self._place)), [plane], self._model._settings):
            yield readable_images(batch, strict=True)[1][0]

    def _batches(self) -> Iterator[np.ndarray]:
        pixels = chain.from_iterable(self._read(Plane(self._model.image_size)))
        used = compress(pixels, self._is_used)
        while batch := list(islice(used, _BATCH_SIZE)):
            yield np.stack(batch).transpose(0, 3, 1, 2).astype(np.float32, "C") / 255

    def answers(self, session: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the labels, and the unfamiliar flags if the model has a score."""
        labels, scores = [], []
        with progress_bar(desc="Checking", total=self.count, unit="image") as bar:
            for images in self._batches():
                logits, *score = session.run(None, {"images": images})
                labels.append(np.where(np.isfinite(logits).all(1), logits.argmax(1), -1))
                scores += score
                bar.update(len(images))
        flags = np.concatenate(scores) > self._model._unfamiliarity().threshold if scores else None
        return np.concatenate(labels), flags

    def seconds(self, *sessions: Any) -> list[float]:
        """Return each session's best time for an image. They take turns, under the same load."""
        images = next(self._batches())
        calls = [partial(session.run, None, {"images": images}) for session in sessions]
        times = [[timeit(call, number=1) for call in calls] for _ in range(_TIMINGS)]
        return (np.min(times, axis=0) / len(images)).tolist()


def quantise(proto: Any, images: CheckImages) -> Quantised:
    """Return the first 8-bit model that gives enough of the float model's labels."""
    layers, float_session, best = _token_layers(proto), session_of(proto), 0.0
    labels, flags = images.answers(float_session)
    if np.bincount(labels + 1).max() > _MOST_ALIKE * len(labels):
        raise InputError(
            "the model gives nearly all these images one label, so they can't show that 8 bits "
            "keep the classes apart: give --int8 images of several classes"
        )
    for scheme, candidate in _candidates(proto, layers):
        new_labels, new_flags = images.answers(session := session_of(candidate))
        if (agreement := float(np.mean(new_labels == labels))) >= LEAST_AGREEMENT:
            same_flags = None if flags is None else float(np.mean(new_flags == flags))
            seconds = images.seconds(session, float_session)
            return Quantised(candidate, scheme, agreement, same_flags, *seconds)
        best = max(best, agreement)
    raise InputError(
        f"the best 8-bit model has {best:.1%} agreement with the float model's labels, which is "
        f"under {LEAST_AGREEMENT:.0%}: nothing is written. Export without --int8"
    )


def _token_layers(proto: Any) -> list[str]:
    """Name the linear layers that work on tokens. The head and the scores stay in float."""
    weights = {tensor.name for tensor in proto.graph.initializer if len(tensor.dims) == 2}
    tokens = {x.name for x in proto.graph.value_info if len(x.type.tensor_type.shape.dim) > 2}
    products = [node for node in proto.graph.node if node.op_type == "MatMul"]
    if layers := [n.name for n in products if n.input[0] in tokens and n.input[1] in weights]:
        return layers
    raise InputError("--int8 quantises a transformer's layers, and this backbone has none")


def _candidates(proto: Any, layers: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield 8-bit models with their schemes' names, from the fastest to the most accurate."""
    tools = import_extra("onnxruntime.quantization", "onnx")
    blockwise = import_extra("onnxruntime.quantization.matmul_nbits_quantizer", "onnx")
    del proto.graph.value_info[:]  # the tools transpose weights, and would leave their old shapes
    with TemporaryDirectory() as scratch:
        # Without reduce_range, the sums overflow on a processor that lacks VNNI.
        options = {"per_channel": True, "reduce_range": True, "nodes_to_quantize": layers}
        path = Path(scratch, "model.onnx")
        tools.quantize_dynamic(_with_token_scales(proto, layers), path, ["MatMul"], **options)
        dynamic = import_extra("onnx", "onnx").load(path)
    yield "dynamic", dynamic
    # A scale for each 32 values keeps an outlier from flattening the others.
    others = [node.name for node in proto.graph.node if node.name not in layers]
    for scheme, level in (("blockwise", 4), ("weights-only", 1)):  # products in int8, or in float
        config = blockwise.DefaultWeightOnlyQuantConfig(32, True, level, bits=8)
        quantiser = blockwise.MatMulNBitsQuantizer(
            copy.deepcopy(proto), nodes_to_exclude=others, algo_config=config
        )
        quantiser.process()
        yield scheme, quantiser.model.model


def _with_token_scales(proto: Any, layers: list[str]) -> Any:
    """Return the same function, in which each of `layers` gets tokens scaled to at most 1.

    Dynamic quantisation has one scale for a whole batch, which a few large tokens would set.
    """
    onnx, proto = import_extra("onnx", "onnx"), copy.deepcopy(proto)
    make, nodes = onnx.helper.make_node, []
    for name, value in (("last_axis", np.array([-1])), ("tiny", np.array(1e-12, np.float32))):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    for node in proto.graph.node:
        if node.name not in layers:
            nodes.append(node)
            continue
        (x, weight), [y] = node.input, node.output
        nodes += [
            make("Abs", [x], [f"{y}_abs"]),
            make("ReduceMax", [f"{y}_abs", "last_axis"], [f"{y}_norm"]),
            make("Max", [f"{y}_norm", "tiny"], [f"{y}_scale"]),
            make("Div", [x, f"{y}_scale"], [f"{y}_input"]),
            make("MatMul", [f"{y}_input", weight], [f"{y}_output"], node.name),
            make("Mul", [f"{y}_output", f"{y}_scale"], [y]),
        ]
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    return proto
