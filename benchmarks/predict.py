"""Measures prediction: its speed beside open_clip, and its memory as the number of images grows.

python benchmarks/predict.py speed RUN IMAGES SCRATCH
python benchmarks/predict.py memory SCRATCH

For `speed`, RUN must have the backbone clip-b32. For `memory`, the backbone is a tiny ViT with
random weights, so that the images' own cost shows.
"""

import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import open_clip
import torch
from PIL import Image
from support import generate_images, hardware, measure, save_random_clip

from domainbed_csvpt import fit, load
from domainbed_csvpt.cli.export import export
from domainbed_csvpt.model.predicting import images_at

COUNTS = (10_000, 100_000)
REPEATS = {1: 15, 32: 3}  # by the number of images in a call


def with_open_clip() -> Callable[[list[str]], Any]:
    """Return what a user would write without this package. It stops at the features."""
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    encode = torch.inference_mode()(model.eval().encode_image)
    return lambda paths: encode(torch.stack([transform(Image.open(path)) for path in paths]))


def onnx_logits(session: Any, paths: list[str]) -> Any:
    bilinear = Image.Resampling.BILINEAR
    images = [Image.open(path).convert("RGB").resize((224, 224), bilinear) for path in paths]
    pixels = np.array(images).transpose(0, 3, 1, 2).astype(np.float32) / 255
    return session.run(["logits"], {"images": pixels})


def speed(run: Path, images: Path, scratch: Path) -> None:
    """Time each way from files to outputs, in turn. Processor time omits waiting for a core."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read at import
    import onnxruntime

    scratch.mkdir(parents=True, exist_ok=True)
    ways = {"open_clip": with_open_clip(), "classify": load(run).classify}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for name, int8 in (("float.onnx", None), ("int8.onnx", images)):
        if not (scratch / name).exists():
            export(run, scratch / name, int8)
        ways[name] = partial(onnx_logits, onnxruntime.InferenceSession(scratch / name, options))
    paths = list(islice(images_at(images), max(REPEATS)))
    print(f"{torch.get_num_threads()} threads, onnxruntime {onnxruntime.__version__}")
    for way in ways.values():
        way(paths[:2])  # warms up
    for count, repeats in REPEATS.items():
        processor, clock = defaultdict(list), defaultdict(list)
        for _, (name, way) in product(range(repeats), ways.items()):
            began = time.process_time(), time.perf_counter()
            way(paths[:count])
            processor[name].append(1e3 * (time.process_time() - began[0]) / count)
            clock[name].append(1e3 * (time.perf_counter() - began[1]) / count)
        for name, times in processor.items():
            print(
                f"{name}, {count} at a time: {median(times):.0f} ms an image of processor time "
                f"({min(times):.0f} to {max(times):.0f}), {median(clock[name]):.0f} by the clock",
                flush=True,
            )


def tiny_backbone(folder: Path) -> str:
    vision = {"image_size": 32, "patch_size": 16, "width": 32, "head_width": 16, "layers": 2}
    text = {"context_length": 8, "vocab_size": 16, "width": 16, "heads": 2, "layers": 1}
    return save_random_clip({"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}, folder)


def memory(scratch: Path) -> None:
    run, log = scratch / "predict-run", scratch / "predict.log"
    few = generate_images(scratch / "predict-few", {"a": 70, "b": 70}, 64)
    fit(few, run, steps=1, backbone=tiny_backbone(scratch / "tiny"))
    for count in COUNTS:
        data = generate_images(scratch / f"scale-{count}", dict.fromkeys("abcd", count // 4), 64)
        command = ["predict", run, data, "--json", "--reject-unfamiliar"]
        _, peak = measure(["-m", "domainbed_csvpt.cli", *command], log)
        answers = log.read_text().count('{"path": ')
        print(f"{count} images: {answers} answers, peak memory {1e3 * peak:.0f} MB", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # onnxruntime's quantiser logs every layer
    print(hardware(), flush=True)
    modes: dict[str, Callable[..., None]] = {"speed": speed, "memory": memory}
    modes[sys.argv[1]](*map(Path, sys.argv[2:]))
