"""Hides each domain in turn from `csvpt auto` and from the baseline script. It resumes.

python benchmarks/auto.py SCRATCH MINUTES DATASET_FOLDER... [--last] [--scored N] [--baselines ...]

Each run starts from an empty cache. Afterwards, and off the clock, all are scored on the same
images of the hidden domain.
"""

import argparse
import csv
import json
import shutil
from pathlib import Path
from statistics import mean
from typing import Any

from support import hardware, measure

from domainbed_csvpt.automl.sample import draw
from domainbed_csvpt.training.prepare import prepare

CSVPT = "-m", "domainbed_csvpt.cli"
BACKBONES = ["siglip2-b16", "siglip-b16", "clip-b16", "clip-b32"]
COLUMNS = ["auto", "auto_balanced", "expected"]


def list_scored(domain: Path, count: int, file: Path) -> None:
    """Write a random sample of the domain. It starts with the images that `auto` scores itself."""
    data = prepare(domain.parent.absolute(), file, [domain.name])
    files = draw(data, True, count, 0).files
    rows = zip(files.paths, [data.classes[label] for label in files.labels], strict=True)
    with file.open("w", newline="") as output:
        csv.writer(output).writerows([("path", "label"), *rows])


def run_auto(folder: Path, domain: Path, minutes: float, scored: int) -> dict[str, Any]:
    if (kept := folder / "row.json").exists():
        return json.loads(kept.read_text())
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    run, cache = folder / "auto", folder / "cache"
    options = "--out", run, "--minutes", minutes, "--test-domain", domain.name
    command = *CSVPT, "auto", domain.parent, *options
    seconds, memory = measure(command, folder / "auto.txt", CSVPT_CACHE=cache)
    found = json.loads((run / "auto.json").read_text())
    list_scored(domain, scored, folder / "scored.csv")
    scoring = *CSVPT, "evaluate", run, folder / "scored.csv", "--json"
    measure(scoring, log := folder / "evaluate.txt", CSVPT_CACHE=cache)
    scores = json.loads([line for line in log.read_text().splitlines() if line[:1] == "{"][-1])
    row = {key: found[key] for key in ("recipe", "backbone", "images_used", "expected_range")}
    row |= {"hardware": hardware(), "seconds": seconds, "peak_gb": memory}
    row |= {"auto": scores["accuracy"], "auto_balanced": scores["balanced_accuracy"]}
    row |= {"scored": scores["images"], "interval": scores["interval"]}
    kept.write_text(json.dumps(row := row | {"expected": found["expected_accuracy"]}))
    return row


def run_baseline(folder: Path, domain: Path, minutes: float, backbone: str) -> dict[str, float]:
    if not (kept := folder / f"baseline-{backbone}.json").exists():
        script, scored = Path(__file__).with_name("baseline.py"), folder / "scored.csv"
        command = script, domain.parent, domain.name, minutes, backbone, scored, kept
        measure(command, folder / "baseline.txt")
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("minutes", type=float)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--last", action="store_true", help="hide only the last domain by name")
    parser.add_argument("--scored", type=int, default=10**9, help="the most images to score")
    parser.add_argument("--baselines", nargs="*", default=BACKBONES, choices=BACKBONES)
    args = parser.parse_args()
    for data in args.datasets:
        rows = []
        for domain in sorted(data.iterdir())[-1 if args.last else 0 :]:
            folder = args.scratch / data.name / domain.name
            rows.append(row := run_auto(folder, domain, args.minutes, args.scored))
            print(
                f"{data.name} {domain.name}: {row['recipe']} on {row['backbone']}, "
                f"{row['images_used']} images, {row['seconds']:.0f} s, {row['peak_gb']:.1f} GB",
                *(f"{key} {100 * row[key]:.1f}" for key in COLUMNS),
                sep=" | ",
            )
            for backbone in args.baselines:
                found = run_baseline(folder, domain, args.minutes, backbone)
                cells = (f"{key} {value:.4g}" for key, value in found.items())
                print(f"  baseline on {backbone}", *cells, sep=" | ", flush=True)
        means = (f"{key} {100 * mean(row[key] for row in rows):.1f}" for key in COLUMNS)
        print(f"{data.name} mean", *means, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
