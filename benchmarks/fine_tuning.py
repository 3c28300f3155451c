"""A plain timm fine-tuning, with none of our code, that stops when its minutes are up.

python benchmarks/fine_tuning.py DATASET_FOLDER TEST_DOMAIN MINUTES OUT.json

ResNet-18 at 128 px, AdamW at 3e-4 on a cosine schedule, batches of 32, crops and flips.
"""

import json
import math
import sys
import time
from itertools import chain, repeat
from pathlib import Path

import timm
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

SIDE, RATE, BATCH = 128, 3e-4, 32


def main(data: Path, test: str, minutes: float, out: Path) -> None:
    began = time.monotonic()
    torch.manual_seed(0)
    last = [
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    varied = [transforms.RandomResizedCrop(SIDE, (0.7, 1)), transforms.RandomHorizontalFlip()]
    plain = transforms.Compose([transforms.Resize((SIDE, SIDE)), *last])
    hidden = ImageFolder(data / test, plain)
    others = sorted(folder for folder in data.iterdir() if folder.name != test)
    sources: Dataset = ConcatDataset(
        [ImageFolder(folder, transforms.Compose([*varied, *last])) for folder in others]
    )
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(hidden.classes))
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    in_16_bits = torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported())
    seen = 0
    for x, y in chain.from_iterable(repeat(DataLoader(sources, BATCH, True, drop_last=True))):
        if (share := (time.monotonic() - began) / 60 / minutes) >= 1:
            break
        optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * share)) / 2
        with in_16_bits:
            loss = torch.nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen += len(x)
    with torch.no_grad(), in_16_bits:
        hits = sum(
            int((model.eval()(x).argmax(1) == y).sum()) for x, y in DataLoader(hidden, BATCH)
        )
    out.write_text(json.dumps({"accuracy": hits / len(hidden), "images_trained": seen}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]), Path(sys.argv[4]))
