"""`csvpt explain`."""

from collections.abc import Sequence
from pathlib import Path

from ..data.decoding import open_image, refusing_truncated_files
from ..display import text_table
from ..errors import InputError
from ..explain.figure import columns_for, draw
from ..files import write_whole
from ..plots import figure_suffix
from ..training.loading import load_named


def explain_runs(runs: Sequence[Path], paths: Sequence[Path], out: Path) -> None:
    suffix = figure_suffix(out)
    if any(out.resolve() == path.resolve() for path in paths):
        raise InputError(f"--out {out} would overwrite the image: choose another name")
    with refusing_truncated_files():
        images = [open_image(str(path)) for path in paths]
    models = [load_named(run) for run in runs]
    names = [algorithm for algorithm, _ in models]
    titled = [
        (f"{name}\n{run}" if names.count(name) > 1 else name, model)
        for run, (name, model) in zip(runs, models, strict=True)
    ]
    columns = columns_for(titled, images)
    write_whole(out, draw(images, columns, suffix))
    if shares := {c.title: c.prompt_share()[0].tolist() for c in columns if c.has_prompts}:
        depth = max(map(len, shares.values()))
        rows = [
            [" ".join(n.split()), *(f"{100 * s:z.1f}" for s in row)] for n, row in shares.items()
        ]
        rows = [row + [""] * (1 + depth - len(row)) for row in rows]
        print("The prompts' share of the pooled tokens' attention, in per cent, by layer:")
        print(text_table(["", *map(str, range(1, depth + 1))], rows))
    print(f"The figure is {out}")
