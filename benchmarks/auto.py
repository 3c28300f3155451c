"""Hides each domain in turn from `csvpt auto`, and holds its claims to account. It resumes.

python benchmarks/auto.py SCRATCH MINUTES DATASET_FOLDER...

Beside it stand a plain fine-tuning of the same minutes, and `fit` with LogisticProbe on the
backbone and size that `auto` chose. All are scored on the whole hidden domain.
"""

import json
import sys
from pathlib import Path
from statistics import mean
from typing import Any

from support import measure, measured_once

from domainbed_csvpt.runs.folder import RunFolder
from domainbed_csvpt.runs.records import select, validation_accuracy

CSVPT = "-m", "domainbed_csvpt.cli"


def hide(scratch: Path, minutes: float, domain: Path) -> dict[str, Any]:
    data, name = domain.parent, domain.name
    folder = scratch / data.name / name
    if (kept := folder / "row.json").exists():
        return json.loads(kept.read_text())
    log, cache, hidden = folder / "log", folder / "cache", ["--test-domain", name]
    command = [*CSVPT, "auto", data, "--out", folder / "auto", "--minutes", minutes, *hidden]
    seconds = measured_once(folder, "auto", [command])
    found = json.loads((folder / "auto" / "auto.json").read_text())
    tested = found["test"][name]
    if tested["images"] < found["images"][name]:  # the others are scored on the copies too
        measure([*CSVPT, "evaluate", folder / "auto", domain, "--json"], log, CSVPT_CACHE=cache)
        tested |= {"accuracy": json.loads(log.read_text().splitlines()[-1])["accuracy"]}
    same = [f"--set={key}={found[key]}" for key in ("backbone", "image_size")]
    probe = [*CSVPT, "fit", data, "--out", folder / "probe", "--algorithm", "LogisticProbe"]
    measure([*probe, "--steps", 1, *hidden, *same], log, CSVPT_CACHE=cache)
    record = select(RunFolder(folder / "probe").read_records())
    number, share = record["args"]["test_envs"][0], record["args"]["holdout_fraction"]
    inner, outer = (record[f"env{number}_{split}_acc"] for split in ("in", "out"))
    row = {key: found[key] for key in ("chosen", "backbone", "image_size", "expected_range")} | {
        "hidden": f"{data.name} {name}",
        "seconds": seconds,
        "auto": tested["accuracy"],
        "probe": (1 - share) * inner + share * outer,
        "expected": found["expected_accuracy"],
        "held_out": validation_accuracy(record),
        "ece_before": tested["ece_before"],
        "ece": tested["ece"],
    }
    kept.write_text(json.dumps(row))
    return row


def fine_tune(scratch: Path, minutes: float, domain: Path) -> dict[str, float]:
    if not (kept := scratch / domain.parent.name / domain.name / "tuned.json").exists():
        script = Path(__file__).with_name("fine_tuning.py")
        measure([script, domain.parent, domain.name, minutes, kept], kept.with_name("log"))
    return {"tuned": json.loads(kept.read_text())["accuracy"]}


def main(scratch: Path, minutes: float, datasets: list[Path]) -> None:
    domains = [domain for data in datasets for domain in sorted(data.iterdir())]
    rows = [hide(scratch, minutes, domain) for domain in domains]
    rows = [row | fine_tune(scratch, minutes, d) for row, d in zip(rows, domains, strict=True)]
    keys = "auto", "probe", "tuned", "expected", "held_out", "ece_before", "ece"
    print("hidden", "chosen", "seconds", *keys, "range", sep=" | ")
    for row in rows:
        chosen = "{chosen}, {backbone}, {image_size} px".format(**row)
        span = " to ".join(f"{100 * end:.0f}" for end in row["expected_range"])
        scores = (f"{100 * row[key]:.1f}" for key in keys)
        print(row["hidden"], chosen, f"{row['seconds']:.0f}", *scores, span, sep=" | ")
    print("mean", "", "", *(f"{100 * mean(r[key] for r in rows):.1f}" for key in keys), sep=" | ")
    for claim, truth in (("expected", "auto"), ("held_out", "probe")):
        errors = [100 * (row[claim] - row[truth]) for row in rows]
        print(f"{claim}: mean error {mean(errors):+.1f}, absolute {mean(map(abs, errors)):.1f}")
    held = sum(r["expected_range"][0] <= r["auto"] <= r["expected_range"][1] for r in rows)
    print(f"The range held {held} times of {len(rows)}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), [*map(Path, sys.argv[3:])])
