"""`make test-gpu`: the GPU's tests and benchmarks, with no network, weights or data.

It needs only the standard library to start. It makes a temporary environment that sees the wheels,
this checkout and this Python's own packages, in that order. A stage that fails stops no other.
"""

import argparse
import json
import os
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock

ROOT = Path(__file__).resolve().parent.parent
MOST_SECONDS = 900  # for one stage, so that one that hangs does not stop the others
DESCRIBE = """
import torch
from domainbed_csvpt.hardware import default_device, describe_device
from domainbed_csvpt.runs.costs import versions
print(describe_device(default_device()), versions())
if default_device().type != "cuda":
    raise SystemExit("There is no CUDA device. To rehearse without one, set SIMULATED=1.")
"""
FIND_DOMAINBED = """
from domainbed_csvpt.sweep.execution import find_kind
find_kind("domainbed")
"""
# They run side by side, since each spends most of its time compiling or starting Python.
TEST_GROUPS = {
    "tests of graphs": "replay_graphs",
    "tests of resuming": "resumes or two_forward",
    "stock train and sweep": "stock",
}
TEST_GROUPS["other tests"] = f"not ({' or '.join(TEST_GROUPS.values())})"


class Suite:
    def __init__(self, scratch, record, simulated):
        self.scratch, self.path, self.simulated = scratch, record, simulated
        self.record = {"simulated": simulated, "result": "unfinished", "stages": {}}
        self._began, self._lock = time.monotonic(), Lock()
        self.python = scratch / "env/bin/python"
        self.write()

    def write(self):
        with self._lock:
            self.record["seconds"] = round(time.monotonic() - self._began)
            self.path.write_text(json.dumps(self.record, indent=2) + "\n")

    def make_environment(self, wheels):
        venv.create(self.scratch / "env", symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.scratch / "env"}))
        own = [*filter(None, [site.ENABLE_USER_SITE and site.USER_SITE]), *site.getsitepackages()]
        # Unlike PYTHONPATH, `addsitedir` also runs the checkout's .pth file, which is the plugin.
        lines = [f"import site; site.addsitedir({str(place)!a})" for place in (ROOT, *own)]
        (paths := packages / "paths.pth").write_text("\n".join(lines))
        if wheels:
            options = "--no-index", "--no-deps", "--no-compile", "--ignore-installed", "--quiet"
            files = sorted(wheels.resolve().glob("*.whl"))
            self.run("wheels", "-m", "pip", "--isolated", "install", *options, *files)
        if self.simulated:
            lines += [str(ROOT / "tests"), "import pretend_cuda; pretend_cuda.plug_in_for_good()"]
            paths.write_text("\n".join(lines))

    def run(self, name, *arguments, has_figures=False):
        """Run Python, add the outcome to the record, and return whether it passed."""
        began, log = time.monotonic(), self.scratch / f"{name}.log"
        self.note(name, {"result": "running"})
        offline = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        offline["DOMAINBED"] = os.path.abspath(
            os.path.expanduser(os.environ.get("DOMAINBED") or "~/DomainBed")
        )
        with log.open("w") as output:
            process = subprocess.Popen(
                [self.python, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | offline,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            with suppress(subprocess.TimeoutExpired):
                process.wait(MOST_SECONDS)
            timed_out = process.poll() is None
            process.send_signal(signal.SIGKILL)
        passed, text = process.wait() == 0, log.read_text(errors="replace")
        if passed and has_figures and self.simulated:
            text = "not measured: the device is simulated"
        for place, word in ((self.scratch, "SCRATCH"), (ROOT, ".")):
            text = text.replace(str(place), word)
        result = "passed" if passed else "timed out" if timed_out else "failed"
        seconds, lines = round(time.monotonic() - began), text.splitlines()[-400:]
        self.note(name, {"result": result, "seconds": seconds, "output": lines})
        print("\n".join([f"== {name}: {result} in {seconds} s", *lines]), flush=True)
        return passed

    def note(self, name, outcome):
        with self._lock:
            self.record["stages"][name] = outcome
        self.write()

    def test(self, name):
        options = "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"
        options += "--basetemp", self.scratch / name.replace(" ", "-")
        self.run(
            name, "-m", "pytest", *options, "tests/test_accelerator.py", "-k", TEST_GROUPS[name]
        )

    def run_all(self, wheels):
        self.make_environment(wheels)
        if self.run("device", "-c", DESCRIBE):  # without one, every test would skip
            with ThreadPoolExecutor(len(TEST_GROUPS) + 1) as pool:
                pool.submit(self.run, "DomainBed", "-c", FIND_DOMAINBED)
                list(pool.map(self.test, TEST_GROUPS))
            size, steps = ("tiny", 3) if self.simulated else ("ViT-B-16", 1201)
            for name, count in (("step", 1 if self.simulated else 5), ("full_job", steps)):
                script = f"benchmarks/{name}.py"
                self.run(f"benchmark {name}", script, self.scratch, count, size, has_figures=True)
        failed = [name for name, s in self.record["stages"].items() if s["result"] != "passed"]
        self.record["result"] = "failed" if failed else "passed"
        self.write()
        where = " on a simulated device" if self.simulated else ""
        print(f"Failed: {', '.join(failed)}." if failed else f"Every stage passed{where}.")
        print(f"The record is {self.path}")
        return not failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that this Python lacks")
    parser.add_argument("--record", type=Path, default=Path("test-gpu.json"))
    parser.add_argument("--simulated", action="store_true", help="rehearse without a GPU")
    given = parser.parse_args()
    if given.wheels and not any(given.wheels.glob("*.whl")):
        parser.error(f"{given.wheels} holds no wheels")
    if not given.record.parent.is_dir() or given.record.is_dir():
        parser.error(f"can't write the record {given.record}: name a file in a folder that exists")
    with tempfile.TemporaryDirectory(prefix="csvpt-gpu-") as scratch:
        sys.exit(not Suite(Path(scratch), given.record, given.simulated).run_all(given.wheels))


if __name__ == "__main__":
    main()
