"""`csvpt export`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import InputError
from ..files import check_output, write_whole
from .options import StoredRun, cleaning_up


@cleaning_up()
def export(
    run: StoredRun,
    out: Annotated[Path, Option(metavar="FILE.onnx|FOLDER", help="What to write.")],
    int8: Annotated[
        Path | None,
        Option(metavar="IMAGES", help="Write 8-bit ONNX, if it keeps 98% of these images' labels."),
    ] = None,
    with_features: Annotated[
        bool,
        Option("--with-features", help="Keep what adapt needs. It can identify training images."),
    ] = False,
) -> None:
    """Write the whole model: as one ONNX file, or as a run folder that needs no network.

    Example: csvpt export run --out model.onnx
    """
    if out.suffix.lower() == ".onnx":
        check_output(out)
        if os.path.lexists(out):
            raise InputError(f"{out} exists already: delete it, or name a new file")
        if with_features:
            raise InputError(f"--with-features is for a folder, and {out} is an ONNX file")
        return _export_onnx(run, out, int8)
    if int8:
        raise InputError(f"--int8 writes an ONNX file, so --out {out} should end in .onnx")
    if out.suffix[1:2].isalpha() and not out.is_dir():
        raise InputError(f"--out {out} should end in .onnx, or name a folder, with no ending")
    from ..automl.card import card_without_pictures
    from ..runs.export_folder import export_folder

    export_folder(run, out, with_features, card_without_pictures)
    print(f"{out} holds the model and its backbone. predict, evaluate and load take it offline.")


def _export_onnx(run: Path, out: Path, int8: Path | None) -> None:
    from ..runs.export_int8 import CheckImages, quantise
    from ..runs.export_onnx import load_for_onnx, to_onnx

    algorithm, model = load_for_onnx(run)
    images = CheckImages(int8, model) if int8 else None
    proto, gap = to_onnx(algorithm, model)
    outputs = f"logits as [batch, {len(model.classes)}]"
    outputs += " and unfamiliarity as [batch]" if len(proto.graph.output) > 1 else ""
    check = f"onnxruntime agrees with PyTorch to {gap:.0e}."
    if images:
        float_bytes, result = proto.ByteSize(), quantise(proto, images)
        proto = result.proto
        proto.metadata_props.add(key="int8", value=result.scheme)
        check = f"8-bit ({result.scheme}) against float, on {images.count:,} images:\n"
        check += f"  agreement  {result.agreement:.1%} of labels"
        if result.flag_agreement is not None:
            check += f", {result.flag_agreement:.1%} of unfamiliar flags"
        check += (
            f"\n  size       {proto.ByteSize() / 1e6:.1f} MB against {float_bytes / 1e6:.1f} MB"
            f"\n  speed      {result.float_seconds / result.seconds:.2f} times the float model's: "
            f"{1e3 * result.seconds:.1f} ms an image against {1e3 * result.float_seconds:.1f} ms"
        )
    write_whole(out, proto.SerializeToString())
    size = model.image_size
    print(
        f"{out} takes images, RGB from 0 to 1 as [batch, 3, {size}, {size}], and gives {outputs}."
    )
    print(check)
