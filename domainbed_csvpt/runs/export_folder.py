"""A run's model -> a run folder that holds its backbone, and so loads with no network."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ..backbones import save_backbone
from ..config import FINGERPRINT_KEY
from ..errors import InputError, RunError
from .folder import AUTO, BACKBONE, CARD, DONE, RECORDS, RunFolder
from .loading import load_named


def export_folder(run: Path, out: Path) -> None:
    """The folder appears only once its model is found to give the run's own logits."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"--out {out} exists already: name a new or empty folder")
    if not (parent := out.resolve().parent).is_dir():
        raise InputError(f"there is no folder {out.parent} to write {out.name} in")
    algorithm, model = load_named(run)
    with TemporaryDirectory(prefix=".csvpt-export-", dir=parent) as scratch:
        (folder := Path(scratch, "run")).mkdir()
        source = save_backbone(model._backbone, folder / BACKBONE).partition(":")[0]
        description = {
            "algorithm": algorithm,
            "classes": model.classes,
            "hparams": model._settings.changed(backbone=f"{source}:{BACKBONE}").recorded(),
            "holds_backbone": True,
            FINGERPRINT_KEY: model._backbone.fingerprint,
        }
        RunFolder(folder).write_model(model.state_dict(), description)
        for name in (RECORDS, AUTO, CARD, DONE):
            if (run / name).is_file():
                shutil.copyfile(run / name, folder / name)
        images = torch.randn(2, 3, *[model.image_size] * 2, generator=torch.Generator())
        with torch.no_grad():
            if not torch.allclose(load_named(folder)[1](images), model(images), atol=1e-3):
                raise RunError("the copy's logits differ from the run's: nothing is written")
        if out.exists():
            out.resolve().rmdir()
        folder.rename(out.resolve())
