"""`csvpt explain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..display import text_table
from ..errors import InputError
from ..files import write_whole
from ..plots import figure_suffix


def explain(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders or model.pkl files.")],
    image: Annotated[list[Path], Option(help="An image to explain. May be repeated.")],
    out: Annotated[Path, Option(metavar="FIGURE.png", help="A .png, .pdf or .svg file.")],
) -> None:
    """Draw where the pretrained backbone and each run look, and the prompts' share of attention.

    Example: csvpt explain vpt csvpt --image dog.jpg --out figure.png
    """
    from ..data.decoding import open_image, refusing_truncated_files
    from ..explain.figure import columns_for, draw
    from ..runs.loading import load_named

    suffix = figure_suffix(out)
    if any(out.resolve() == path.resolve() for path in image):
        raise InputError(f"--out {out} would overwrite the image: choose another name")
    models = [load_named(run) for run in runs]
    if len(depths := {tuple(m._settings.black_to_white or ()) for _, m in models}) > 1:
        raise InputError(
            "these runs differ in bit_depth or value_range, so they see different pixels: "
            "explain each alone"
        )
    with refusing_truncated_files():
        images = [open_image(str(path), False, min(depths)) for path in image]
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
