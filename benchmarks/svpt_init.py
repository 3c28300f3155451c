"""Source-domain validation of SVPT for each initial scale of W. The last domain is never read.

python benchmarks/svpt_init.py DATA/PACS OUT 0.0001 0.001 0.01 0.1

Run again, it goes on where it stopped.
"""

import sys
from pathlib import Path
from unittest.mock import patch

from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.model.prompts import LONE_GENERATOR_SCALE
from domainbed_csvpt.runs.records import validation_accuracy
from domainbed_csvpt.training.fitting import fit_folder

SETTINGS = {"backbone": "hf:facebook/dinov2-small", "image_size": 112, "batch_size": 8}
STEPS = 100


def main(data: Path, out: Path, scales: list[float]) -> None:
    sources = out / "sources"
    if not sources.exists():
        sources.mkdir(parents=True)
        for domain in read_domains(data.absolute())[0][:-1]:
            (sources / domain.name).symlink_to(domain.root)
    print("| algorithm | scale | source validation | mean loss |\n|---|---|---|---|")
    for algorithm in ("SVPT", "SVPTShallow"):
        for scale in scales:
            with patch.dict(LONE_GENERATOR_SCALE, deep=scale, shallow=scale):
                run = fit_folder(
                    sources,
                    out / f"{algorithm}-{scale:g}",
                    SETTINGS,
                    says_time=False,
                    test_domain=None,
                    algorithm=algorithm,
                    steps=STEPS,
                    checkpoint_freq=STEPS,
                    seed=0,
                )
            last = run.read_records()[-1]
            accuracy = 100 * validation_accuracy(last)
            print(f"| {algorithm} | {scale:g} | {accuracy:.1f} | {last['loss']:.3f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [float(scale) for scale in sys.argv[3:]])
