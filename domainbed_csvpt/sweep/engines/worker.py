"""The worker process of the `csvpt` engine: tasks come on stdin, results go to stdout."""

import json
import os
import sys
from dataclasses import asdict
from importlib import import_module
from queue import SimpleQueue
from threading import Thread

from .base import JobCall


def main() -> None:
    # The pipes get descriptors of their own, so that nothing that a job prints goes into them.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(sys.stderr.fileno(), 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    tasks: SimpleQueue[JobCall] = SimpleQueue()

    def listen() -> None:
        for line in requests:
            tasks.put(JobCall(**json.loads(line)))
        os._exit(1)  # the runner is gone, perhaps by kill -9: give up the job and its lock

    # On Windows, loading numpy or torch hangs while a thread waits on the standard input.
    import_module("domainbed_csvpt.sweep.execution")
    Thread(target=listen, daemon=True).start()
    while True:
        print(json.dumps(asdict(tasks.get()())), file=answers, flush=True)


if __name__ == "__main__":
    main()
