"""Defines a job: the arguments of one stock `train` command, stored in the job's folder."""

import argparse
import json
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, chdir
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from ..errors import InputError
from ..files import write_json
from ..methods.settings import earlier_defaults
from ..runs.folder import FORMAT, RECORDS, RunFolder, check_format
from ..runs.identity import check_same_images

JOB_FILE = "job.json"


class Job(BaseModel):
    format: int = FORMAT
    args: dict[str, Any]
    directory: str  # where the sweep was launched, which its relative paths start from
    dataset_folder: str | None = None  # where the dataset is a folder that the user named
    data_digest: str | None = None  # of the images that `csvpt sweep` planned it on
    rungs: list[int] = []  # the steps at which halving compares it with the other draws
    n_draws: int = 0  # that halving compares; 0 if it is not recorded
    kept: dict[str, Any] = {}  # the old values of defaults that changed after its sweep began
    defaults_version: int = 3  # a file without it is from before the prompts' defaults changed

    @property
    def folder(self) -> Path:
        return Path(self.args["output_dir"]).absolute()

    @property
    def kind(self) -> str:
        return self.args.get("kind", "domainbed")

    @property
    def given(self) -> dict[str, Any]:
        """Return the job's `--hparams`, together with the old defaults that it has `kept`."""
        try:
            return self.kept | dict(json.loads(self.args.get("hparams") or "{}"))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"--hparams {self.args['hparams']} is not a JSON object: {error}"
            ) from error

    @classmethod
    def from_command(
        cls, command: str, folder_of: Callable[[str], str | None] = lambda name: None
    ) -> "Job":
        words = shlex.split(command)
        if words[1:3] != ["-m", "domainbed.scripts.train"]:
            raise InputError(f"this launcher runs only domainbed.scripts.train, not: {command}")
        args = vars(_train_parser().parse_args(words[3:]))
        return cls(args=args, directory=os.getcwd(), dataset_folder=folder_of(args["dataset"]))

    @classmethod
    def read(cls, folder: Path) -> "Job":
        path = folder / JOB_FILE
        try:
            job = cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            raise InputError(
                f"it has no {JOB_FILE}, since no csvpt launcher reached it: "
                "remove its folder, and launch the sweep again"
            ) from None
        except ValidationError as error:
            raise InputError(
                f"{path} is damaged: {error.errors()[0]['msg']}: "
                "remove its folder, and launch the sweep again"
            ) from error
        check_format(job.format, path)
        if "defaults_version" not in job.model_fields_set:
            # `kept` came in the same release as the setting `patience`.
            known = {"patience": None} if "kept" in job.model_fields_set else {}
            job.kept = earlier_defaults(job.args.get("algorithm", ""), known) | job.kept
        return job

    def write(self) -> Path:
        folder = self.folder
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".job.lock"):  # two launches can race for one job
            write_json(folder / JOB_FILE, self.model_dump())
        return folder

    def check_planned_on(self, digest: str) -> None:
        """Raise if the images are not those that `csvpt sweep` planned the job on."""
        if self.data_digest is not None:
            check_same_images(self.data_digest, digest, RunFolder(self.folder.parent))

    def in_directory(self) -> AbstractContextManager[None]:
        """Return a context in which the job's relative paths are valid."""
        return chdir(self.directory if os.path.isdir(self.directory) else os.curdir)

    def __str__(self) -> str:
        return (
            "{algorithm} on {dataset}, test_envs {test_envs}, hparams_seed {hparams_seed}, "
            "trial_seed {trial_seed}".format(**self.args)
        )


def pinned_notes(jobs: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return a note for each stock algorithm that has fixed hparams which DomainBed would draw."""
    pinned = {args["algorithm"]: args["pinned"] for args in jobs if args.get("pinned")}
    return [
        f"{name} has {', '.join(keys)} pinned, which DomainBed would search."
        for name, keys in pinned.items()
    ]


def is_named_by_sweep(folder: Path) -> bool:
    return len(folder.name) == 32 and set(folder.name) <= set("0123456789abcdef")


def is_job(folder: Path) -> bool:
    has_files = (folder / JOB_FILE).exists() or (folder / RECORDS).exists()
    return folder.is_dir() and (is_named_by_sweep(folder) or has_files)


def job_folders(sweep: Path) -> list[Path]:
    if not sweep.is_dir():
        raise InputError(f"there is no folder {sweep}")
    if (sweep / JOB_FILE).exists():
        return [sweep.absolute()]
    # The jobs of a grid lie one level down, in a folder for each point.
    found = [*sweep.absolute().glob("*"), *sweep.absolute().glob("*=*/*")]
    folders = sorted(filter(is_job, found))
    if not folders:
        raise InputError(f"{sweep} holds no jobs: pass the --output_dir of a sweep")
    return folders


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"can't read a job's command: {message}")


@cache
def _train_parser() -> argparse.ArgumentParser:
    """Return a copy of stock `train`'s parser, which can't be imported. A test compares the two."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    texts = {"data_dir": None, "dataset": "RotatedMNIST", "algorithm": "ERM", "hparams": None}
    texts |= {"output_dir": "train_output"}
    counts = {"hparams_seed": 0, "trial_seed": 0, "seed": 0, "steps": None, "checkpoint_freq": None}
    fractions = {"holdout_fraction": 0.2, "uda_holdout_fraction": 0}
    for kind, defaults in ((str, texts), (int, counts), (float, fractions)):
        for name, default in defaults.items():
            parser.add_argument(f"--{name}", type=kind, default=default)
    tasks = ["domain_generalization", "domain_adaptation"]
    parser.add_argument("--task", choices=tasks, default=tasks[0])
    parser.add_argument("--test_envs", type=int, nargs="+", default=[0])
    parser.add_argument("--skip_model_save", action="store_true")
    parser.add_argument("--save_model_every_checkpoint", action="store_true")
    return parser
