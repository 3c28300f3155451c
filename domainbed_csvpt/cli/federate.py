"""`csvpt federate`."""

from pathlib import Path

from tqdm import tqdm

from ..federated.simulation import Simulation
from ..training.run_folder import RunFolder
from .summary import print_summary


def run_simulation(simulation: Simulation, out: Path) -> None:
    run, task = RunFolder(out), simulation.task
    with run.claimed():
        if not simulation.is_done(run):
            with tqdm(desc=task.algorithm, total=task.rounds, unit="round") as bar:
                simulation.train(run, lambda rounds_done: bar.update(rounds_done - bar.n))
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
