"""The ServerApp. Its run config's `file` is a TOML file on the server."""

from pathlib import Path
from typing import Annotated, Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from pydantic import BaseModel, ConfigDict, Field

from ...config import MOST_STEPS, ROUNDS, ROUNDS_BETWEEN_CHECKPOINTS, Words
from ...data.names import check_names, one_spelling
from ...display import notify
from ...errors import InputError
from ...methods.registry import find_method
from ...methods.settings import refuse_ignored
from ...runs.folder import RunFolder
from ...runs.identity import as_begun
from ...toml_files import read_toml, validate
from ..server import Server
from ..setup import federated_header, make_task
from .messages import Request
from .nodes import Nodes

app = ServerApp()


class ServerFile(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    classes: Annotated[list[Words], Field(min_length=2)]
    out: str = "run"
    algorithm: str = "DiPrompT"
    rounds: int = Field(default=ROUNDS, gt=0, le=MOST_STEPS)
    checkpoint_freq: int = Field(default=ROUNDS_BETWEEN_CHECKPOINTS, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**32)
    timeout: float = Field(default=1800, gt=0)  # seconds, for the clients to connect or to answer
    hparams: dict[str, Any] = {}


@app.main()
def main(grid: Grid, context: Context) -> None:
    if not (name := str(context.run_config["file"])):
        raise InputError("""name the server's file: --run-config 'file="/path/federation.toml"'""")
    serve(grid, Path(name).expanduser().absolute())


def serve(grid: Grid, path: Path) -> None:
    file = validate(ServerFile, read_toml(path), str(path))
    classes = sorted(set(one_spelling(file.classes).values()))
    if len(classes) < len(file.classes):
        raise InputError(f"{path}: classes has {max(classes, key=file.classes.count)!r} twice")
    check_names("classes", [classes])
    run = RunFolder(path.parent / Path(file.out).expanduser())
    if not run.has_begun:
        refuse_ignored(find_method(file.algorithm, federated=True), file.hparams, federated=True)
    given = as_begun(file.algorithm, file.hparams, run, own_images=True)
    task = make_task(file.algorithm, classes, given, (), rounds=file.rounds, seed=file.seed)
    request = Request(
        algorithm=file.algorithm,
        classes=classes,
        settings=task.settings.model_dump(),
        fingerprint=task.backbone.fingerprint,
        output=task.backbone.output,
        rounds=task.rounds,
        seed=task.seed,
    )
    with run.claimed():
        run.refuse_foreign()
        nodes = Nodes(grid, request, file.timeout)
        args = {
            "checkpoint_freq": file.checkpoint_freq,
            "test_envs": [],
            "dataset": path.stem,
            "data_digest": "unseen",  # the server learns nothing of the images
            "clients": nodes.names,
            "output_dir": str(run.path),
        }
        server = Server(task, nodes, run, federated_header(task, file.hparams, nodes.names, **args))
        server.train(lambda done: notify(f"{done} of {task.rounds} rounds are done"))
        run.mark_done()
    notify(f"the model is in {run.path}")
