"""How often a trained model's bf16 predictions agree with the hooked reference's in fp32.

python benchmarks/agreement.py RUN DATA/PACS

On a CPU without bf16 it is emulated: slow, but with the same rounding.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from support import hardware

from domainbed_csvpt import load
from domainbed_csvpt.data.feeds import BatchRequest, ImageFeed, in_batches
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.hardware import default_device
from domainbed_csvpt.model.classifier import Classifier


@torch.no_grad()
def main(run: Path, data: Path) -> None:
    trained, device = load(run), default_device()
    models = []
    for change in ({"precision": "fp32", "reference": True}, {"precision": "bf16"}):
        settings = trained._settings.model_copy(update={"reference": False} | change)
        model = Classifier(
            trained._backbone, trained.classes, settings, trained.head, trained.prompts
        )
        models.append(model.to(device).eval())
    feed = ImageFeed(read_domains(data)[0], trained.image_size, device)
    requests = [
        BatchRequest([(domain, part)], False, ())
        for domain, size in enumerate(feed.sizes.values())
        for part in in_batches(np.arange(size))
    ]
    same = torch.cat(
        [models[0](x).argmax(1) == models[1](x).argmax(1) for x, _ in feed.batches(requests)]
    )
    print(f"{hardware()}\n{same.sum()} of {len(same)} agree: {same.float().mean():.2%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
