"""`csvpt export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import InputError
from .options import StoredRun


def export(
    run: StoredRun,
    out: Annotated[Path, Option(metavar="FILE.onnx|FOLDER", help="What to write.")],
) -> None:
    """Write the whole model: as one ONNX file, or as a run folder that needs no network.

    Example: csvpt export run --out model.onnx
    """
    if out.suffix.lower() != ".onnx":
        if out.suffix[1:2].isalpha() and not out.is_dir():
            raise InputError(f"--out {out} should end in .onnx, or name a folder, with no ending")
        from ..runs.export_folder import export_folder

        export_folder(run, out)
        print(
            f"{out} holds the model and its backbone. predict, evaluate and load take it offline."
        )
        return
    from ..runs.export_onnx import export_onnx

    model, gap = export_onnx(run, out)
    size = model.image_size
    print(
        f"{out} takes images, RGB from 0 to 1 as [batch, 3, {size}, {size}], and gives logits as "
        f"[batch, {len(model.classes)}]. onnxruntime agrees with PyTorch to {gap:.0e}."
    )
