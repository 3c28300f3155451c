"""The script that a user would write in place of `csvpt auto`. It uses none of our code.

python benchmarks/baseline.py DATASET_FOLDER TEST_DOMAIN MINUTES BACKBONE SCORED.csv OUT.json

It embeds training images, evenly over classes and domains, until its minutes are used. It then
scores zero-shot and a scikit-learn probe on the images of SCORED.csv, which is off the clock.
"""

import csv
import json
import random
import sys
import time
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path

import psutil
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from torch.nn import functional as F

OPEN_CLIP = {"clip-b32": "ViT-B-32-quickgelu", "clip-b16": "ViT-B-16-quickgelu"}
TRANSFORMERS = {
    "siglip-b16": "google/siglip-base-patch16-224",
    "siglip2-b16": "google/siglip2-base-patch16-224",
}
BATCH = 16
BEGAN = psutil.Process().create_time()
Encode = Callable[[Sequence], torch.Tensor]


def load(name: str) -> tuple[Encode, Encode]:
    """Return the library's own functions from Pillow images, and from texts, to features."""
    if name in OPEN_CLIP:
        import open_clip

        clip, _, preprocess = open_clip.create_model_and_transforms(OPEN_CLIP[name], "openai")
        return (
            lambda images: clip.eval().encode_image(torch.stack([*map(preprocess, images)])),
            lambda texts: clip.eval().encode_text(open_clip.tokenize(texts)),
        )
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    kinds = AutoModel, AutoImageProcessor, AutoTokenizer
    model, processor, tokenizer = (kind.from_pretrained(TRANSFORMERS[name]) for kind in kinds)
    padded = {"padding": "max_length", "max_length": 64, "return_tensors": "pt"}
    return (
        lambda images: model.vision_model(**processor(images, return_tensors="pt")).pooler_output,
        lambda texts: model.text_model(tokenizer(texts, **padded).input_ids).pooler_output,
    )


@torch.inference_mode()
def embed(encode: Encode, paths: Sequence[Path], deadline: float = float("inf")) -> torch.Tensor:
    rows = []
    with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
        for start in range(0, len(paths), BATCH):
            rows.append(
                encode([Image.open(p).convert("RGB") for p in paths[start : start + BATCH]])
            )
            if time.time() > deadline:
                break
    return F.normalize(torch.cat(rows).float())


def main(data: Path, test: str, minutes: float, backbone: str, scored: Path, out: Path) -> None:
    random.seed(0)
    folders = [folder for folder in sorted(data.glob("*/*")) if folder.parent.name != test]
    shuffled = [random.sample(files := sorted(f.iterdir()), len(files)) for f in folders]
    paths = [path for row in zip_longest(*shuffled) for path in row if path]
    classes = sorted({folder.name for folder in folders})
    encode_images, encode_texts = load(backbone)
    with torch.inference_mode():
        texts = [f"a photo of a {name.replace('_', ' ').lower()}." for name in classes]
        names = F.normalize(encode_texts(texts))
    x = embed(encode_images, paths, BEGAN + 60 * minutes)
    probe = LogisticRegressionCV(
        Cs=[1, 10, 100, 1000], cv=3, class_weight="balanced", max_iter=1000
    )
    probe.fit(x, [path.parent.name for path in paths[: len(x)]])
    found: dict[str, float] = {"images_used": len(x), "seconds": time.time() - BEGAN}
    rows = list(csv.DictReader(scored.read_text().splitlines()))
    x, labels = embed(encode_images, [Path(r["path"]) for r in rows]), [r["label"] for r in rows]
    zero_shot = [classes[i] for i in (x @ names.T).argmax(1)]
    for name, predicted in ("zero_shot", zero_shot), ("probe", probe.predict(x)):
        found[name] = accuracy_score(labels, predicted)
        found[f"{name}_balanced"] = balanced_accuracy_score(labels, predicted)
    out.write_text(json.dumps(found))


if __name__ == "__main__":
    data, test, minutes, backbone, scored, out = sys.argv[1:]
    main(Path(data), test, float(minutes), backbone, Path(scored), Path(out))
