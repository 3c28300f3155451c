"""The search of sweeps/halving.toml, four ways, each from an empty cache. It resumes.

python benchmarks/halving.py SCRATCH DATA [ROW...]

DATA holds PACS/. The stock row runs one `train` after another, as the `local` launcher does.
"""

import json
import sys
import tomllib
from pathlib import Path

from support import measured_once, selected_accuracies

SWEEP = Path(__file__).parent.parent / "sweeps" / "halving.toml"
ROWS = {"whole": ["halving=false"], "halving": [], "halving-patience": ["patience=3"], "stock": []}


def stock_commands(data: Path, out: Path) -> list[list[object]]:
    spec = tomllib.loads(SWEEP.read_text())
    hparams = spec["hparams"] | {"reference": True, "precision": "fp32", "compile": False}
    return [
        [
            *("-m", "domainbed.scripts.train", "--algorithm", "CSVPT", "--dataset", "PACS"),
            *("--data_dir", data, "--output_dir", out / str(draw), "--test_envs", 3),
            *("--steps", spec["steps"], "--checkpoint_freq", spec["checkpoint_freq"]),
            *("--hparams_seed", draw, "--hparams", json.dumps(hparams), "--skip_model_save"),
        ]
        for draw in range(spec["n_hparams"])
    ]


def main(scratch: Path, data: Path, rows: list[str]) -> None:
    for row in rows or ROWS:
        command: list[object] = ["-m", "domainbed_csvpt.cli", "sweep", SWEEP, "--data-dir", data]
        command += ["--out", scratch / row, *(f"--set={setting}" for setting in ROWS[row])]
        commands = stock_commands(data, scratch / row) if row == "stock" else [command]
        seconds = measured_once(scratch, row, commands)
        print(f"{row} | {100 * selected_accuracies(scratch / row)[3]:.1f} | {seconds:.0f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
