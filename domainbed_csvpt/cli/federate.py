"""`csvpt federate`."""

from typing import Annotated

from typer import Option

from ..config import ROUNDS, ROUNDS_BETWEEN_CHECKPOINTS
from ..display import progress_bar
from .options import Assignments, Columns, Data, Images, NewRun, assigned, named_columns


def federate(
    data: Data,
    out: NewRun,
    test_domain: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A domain to score, which no client holds. May be repeated."),
    ] = None,
    algorithm: Annotated[
        str, Option(help="DiPrompT, PromptFL, FedCLIP, ZeroShot, or a visual one such as CSVPT.")
    ] = "DiPrompT",
    rounds: Annotated[int, Option(help="Rounds of training.")] = ROUNDS,
    checkpoint_freq: Annotated[
        int, Option(help="Rounds between evaluations.")
    ] = ROUNDS_BETWEEN_CHECKPOINTS,
    seed: Annotated[int, Option(help="Seeds the splits, the clients and the training.")] = 0,
    columns: Columns = None,
    images: Images = None,
    assignments: Assignments = None,
) -> None:
    """Simulate clients that keep their images. Run it again to resume after an interruption.

    Example: csvpt federate photos --out run --test-domain sketch --set n_clients=10
    """
    from ..federated.simulation import Simulation
    from ..hardware import announce_device
    from ..methods.settings import typed
    from ..runs.folder import RunFolder
    from ..training.run_statistics import add_seen
    from .summary import print_summary

    counts = {"rounds": rounds, "checkpoint_freq": checkpoint_freq, "seed": seed}
    given, run = typed(assigned(assignments)), RunFolder(out)
    simulation = Simulation(
        data,
        out,
        given,
        test_domains=test_domain or (),
        algorithm=algorithm,
        dataset=None,
        images=images,
        columns=named_columns(columns),
        **counts,
    )
    announce_device(simulation.task.device, simulation.task.settings.precision)
    bar = progress_bar(desc=algorithm, total=rounds, unit="round", delay=0.1, leave=True)
    with run.claimed(), bar:
        simulation.train(run, lambda rounds_done: bar.update(rounds_done - bar.n))
        add_seen(out, simulation.data)
        run.mark_done()
    print_summary(run)
    last = run.read_records()[-1]
    print(
        f"A round sends {last['bytes_down']:,.0f} bytes of tensors to its clients, "
        f"and {last['bytes_up']:,.0f} back"
    )
    if "query_acc" in last:
        print(
            f"In the last rounds the query prompt found the true domain of {last['query_acc']:.1%}"
        )
