"""The peak memory of `csvpt federate` with 20 clients and with 200, over 40 rounds of 20.

python benchmarks/clients.py SCRATCH

The towers are tiny and random, but each query prompt is as wide as CLIP's.
"""

import sys
import tempfile
from pathlib import Path

from support import PACS_SIZES, generate_images, hardware, measure, save_random_clip

CONFIG: dict[str, object] = {
    "embed_dim": 512,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 64, "layers": 1},
    "text_cfg": {"width": 512, "heads": 8, "layers": 1},
}


def main(scratch: Path) -> None:
    backbone = save_random_clip(CONFIG, scratch / "tiny-pair")
    data = generate_images(scratch / "clients", dict.fromkeys(PACS_SIZES, 100), 32, classes=2)
    print(hardware())
    for clients in (20, 200):
        with tempfile.TemporaryDirectory(dir=scratch) as run:
            settings = f"backbone={backbone}", f"n_clients={clients}", "clients_per_round=20"
            command = ["-m", "domainbed_csvpt.cli", "federate", data, "--out", run, "--rounds", 40]
            command += [f"--set={setting}" for setting in settings]
            _, peak = measure(command, scratch / "clients.log", CSVPT_CACHE="off")
        print(f"{clients} clients: {peak * 1000:.0f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
