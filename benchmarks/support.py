"""Random weights, generated images and measuring, so that the benchmarks run offline."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import open_clip
import psutil
import torch
from PIL import Image
from safetensors.torch import save_file

from domainbed_csvpt.checkout import find_checkout
from domainbed_csvpt.hardware import default_device, resolve_precision, usable_cores
from domainbed_csvpt.runs.folder import Record, RunFolder
from domainbed_csvpt.runs.records import select

PACS_SIZES = {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}
PACS_SIDE = 227
TINY = "tiny"  # an architecture that shows only that a benchmark runs


def random_clip(architecture: str, folder: Path) -> str:
    """Write an open_clip folder of random weights, and give its backbone name."""
    config = open_clip.get_model_config(f"{architecture}-quickgelu".replace(TINY, "ViT-B-16"))
    if architecture == TINY:
        config["vision_cfg"] |= {"image_size": 32, "layers": 2, "width": 64}
        config["text_cfg"] |= {"layers": 1, "width": 16, "heads": 1}
    return save_random_clip(config, folder / architecture)


def save_random_clip(config: dict[str, object], folder: Path) -> str:
    if not (folder / "open_clip_config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"open_clip:{folder}"


def generate_images(folder: Path, sizes: dict[str, int], side: int, classes: int = 7) -> Path:
    """Smooth random JPEG files. Those that are there already are kept."""
    random = np.random.default_rng(0)
    for domain, count in sizes.items():
        for number in range(count):
            path = folder / domain / f"class{number % classes}" / f"{number}.jpg"
            coarse = Image.fromarray(random.integers(0, 256, (12, 12, 3), dtype=np.uint8))
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                coarse.resize((side, side)).save(path)
    return folder


def measure(arguments: Sequence[object], log: Path, **variables: object) -> tuple[float, float]:
    """Run Python with DomainBed on its path: the seconds, and the peak of resident GB.

    The memory is summed over all its processes, so pages that they share count for each.
    """
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    paths = [os.environ.get("PYTHONPATH"), find_checkout()]
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    began, peak = time.perf_counter(), 0
    with log.open("w") as output:
        command = [sys.executable, *map(str, arguments)]
        process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.25)
    if process.returncode:
        sys.exit(f"{log.read_text()[-3000:]}\nThe command failed. All of its output is in {log}")
    return time.perf_counter() - began, peak / 1e9


def hardware() -> str:
    device = default_device()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    cpu = f"{usable_cores()} cores with {torch.backends.cpu.get_cpu_capability()}"
    precision = resolve_precision("auto", device)
    return f"device {name}, {cpu}, auto precision {precision}, torch {torch.__version__}"


def measured_once(scratch: Path, name: str, commands: Sequence[Sequence[object]]) -> float:
    """The seconds of commands that write `scratch/name`, from an empty cache. It is kept."""
    if not (kept := scratch / name / "seconds.json").exists():
        for old in (scratch / name, cache := scratch / "cache"):
            shutil.rmtree(old, ignore_errors=True)
        scratch.mkdir(parents=True, exist_ok=True)
        times = [measure(command, scratch / "log", CSVPT_CACHE=cache)[0] for command in commands]
        kept.write_text(json.dumps({"seconds": sum(times), "hardware": hardware()}))
    return json.loads(kept.read_text())["seconds"]


def selected_accuracies(sweep: Path) -> dict[int, float]:
    """By test domain, of the setting and checkpoint that source validation prefers."""
    by_domain: dict[int, list[Record]] = defaultdict(list)
    for path in sorted(sweep.rglob("results.jsonl")):
        records = RunFolder(path.parent).read_records()
        by_domain[records[0]["args"]["test_envs"][0]] += records
    return {i: select(by_domain[i])[f"env{i}_in_acc"] for i in sorted(by_domain)}
