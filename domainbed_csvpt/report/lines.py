"""Writes a report as JSON or CSV, with one line for each score. Accuracies are fractions."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..display import csv_line, for_spreadsheet
from .conditions import format_settings
from .contents import UNEQUAL, Report, stored_step
from .differences import Difference
from .notes import count_shared
from .selection import SEEN

_COLUMNS = (
    *("dataset", "algorithm", "conditions", "backbone", "selection", "test_domain"),
    *("accuracy", "standard_error", "trials", "published", "difference_to_published"),
)
_COUNTS = ("draws", "unfinished", "shared_images")


def as_json(report: Report) -> str:
    return "".join(json.dumps(line) + "\n" for line in _lines(report))


def as_csv(report: Report) -> str:
    rows: list[list[Any]] = []
    paired = ["against", "difference", "difference_low", "difference_high"]
    lines = list(_lines(report))
    most = max([1, *(len(line["paired"]) for line in lines)])
    further = [f"{name}_{number}" for number in range(2, most + 1) for name in paired]
    columns = [report.metric.key if key == "accuracy" else key for key in _COLUMNS]
    rows.append([*columns, *paired, "settings", "steps", "folders", *_COUNTS, "notes", *further])
    for line in lines:
        cells = [
            format_settings(line[key]) if key == "conditions" else line[key] for key in columns
        ]
        # Further comparisons go at the end, so that the other columns keep their places.
        versus = [
            [d["against"], d["difference"], *(d["interval"] or [None] * 2)] for d in line["paired"]
        ]
        versus += [[None] * len(paired)] * (most - len(versus))
        cells += versus[0]
        chosen = [
            (format_settings(c["searched"]), str(c["step"]), c["folder"]) for c in line["chosen"]
        ]
        cells += [" | ".join(choice[i] for choice in chosen) for i in range(3)]
        cells += [*(line[key] for key in _COUNTS), " ".join(line["notes"])]
        cells += [cell for more in versus[1:] for cell in more]
        rows.append([for_spreadsheet(c) if isinstance(c, str) else c for c in cells])
    return "".join(csv_line(row) + "\n" for row in rows)


def _lines(report: Report) -> Iterator[dict[str, Any]]:
    rivals = defaultdict(list)
    for row, other in report.pairs:
        rivals[row].append(other)
    for (row, rule, dataset, domain), score in report.scores.items():
        paper = score.published
        differences = {o: report.difference((row, o), rule, dataset, domain) for o in rivals[row]}
        unpaired = [f"Not paired with {o}: {d}." for o, d in differences.items() if d == UNEQUAL]
        shared = count_shared(row.by_dataset[dataset]) if dataset and rule != SEEN else []
        shared = [n for i, n in enumerate(shared) if n is not None and domain in (None, i)]
        yield {
            "dataset": report.dataset_name(dataset),
            "algorithm": row.algorithm,
            "conditions": row.label,
            "backbone": row.conditions["backbone"],
            "selection": rule,
            "test_domain": report.domain_name(dataset, domain),
            "is_summary": domain is None,
            report.metric.key: score.mean,
            "standard_error": score.error,
            "trials": len(score.by_trial),
            "draws": min(map(min, score.draws.values())),
            "unfinished": report.unfinished(row, dataset, domain),
            "shared_images": sum(n or 0 for n in shared) if shared else None,
            "notes": report.notes(row, dataset) + unpaired,
            "published": paper and paper.accuracy,
            "published_in": paper and paper.source,
            "difference_to_published": paper and score.mean - paper.accuracy,
            "paired": [
                {
                    "against": str(other),
                    "difference": d.mean,
                    "interval": d.interval,
                    "trials": d.trials,
                }
                for other, d in differences.items()
                if isinstance(d, Difference)
            ],
            "chosen": [
                {
                    "trial_seed": choice.run.args["trial_seed"],
                    "hparams_seed": choice.run.args["hparams_seed"],
                    "searched": row.searched(choice.run),
                    "step": choice.step,
                    "validation": choice.validation,
                    "accuracy": choice.accuracy,
                    "folder": str(choice.run.folder),
                    "stored_step": stored_step(choice.run),
                }
                for choice in score.choices
            ],
        }
