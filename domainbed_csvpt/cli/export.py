"""`csvpt export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .options import StoredRun


def export(
    run: StoredRun, out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")]
) -> None:
    """Write the whole model as one ONNX file.

    Example: csvpt export run --out model.onnx
    """
    from ..runs.export import export_onnx

    model, gap = export_onnx(run, out)
    size = model.image_size
    print(
        f"{out} takes images, RGB from 0 to 1 as [batch, 3, {size}, {size}], and gives logits as "
        f"[batch, {len(model.classes)}]. onnxruntime agrees with PyTorch to {gap:.0e}."
    )
