"""Tiny backbones, drawn datasets and ways to run the product as a user does."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import open_clip
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from domainbed_csvpt import fit
from domainbed_csvpt.backbones import load_backbone
from domainbed_csvpt.methods.registry import find_method, methods
from domainbed_csvpt.methods.settings import configure, without_effect
from domainbed_csvpt.model import patching
from domainbed_csvpt.runs.folder import RunFolder
from domainbed_csvpt.sweep.jobs import Job
from domainbed_csvpt.training.prepare import prepare

ROOT = Path(__file__).parent.parent
DOMAINBED = Path(os.environ.get("DOMAINBED") or "~/DomainBed").expanduser().absolute()
HAS_DOMAINBED = (DOMAINBED / "domainbed" / "algorithms.py").exists()
NO_DOMAINBED = f"no DomainBed checkout at {DOMAINBED}: set DOMAINBED"
needs_domainbed = pytest.mark.skipif(not HAS_DOMAINBED, reason=NO_DOMAINBED)

VARIANTS = list(patching.VARIANTS)
ALGORITHMS = list(methods())
# Those that take gradient steps.
TRAINED = [name for name, method in methods().items() if method.default_steps is None]
DOMAINS = ["art", "cartoon", "photo", "sketch"]
CLASSES = ["blue", "green", "red"]
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
DINO = "facebook/dinov2-small"
SIGLIP = "google/siglip-base-patch16-224"

TIMM_ARGS = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}


def randomise(module, seed=0, scale=0.2):
    """Zeros and ones hide mistakes, so every parameter is moved off its initial value."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(scale * torch.randn(parameter.shape, generator=generator))
    return module


def configured(algorithm="CSVPT", **given):
    return configure(find_method(algorithm), given)


def usable(algorithm, given, federated=False):
    """`given` without the settings that `fit` or `federate` would refuse for this algorithm."""
    idle = without_effect(find_method(algorithm, federated=federated), given, federated=federated)
    return {key: value for key, value in given.items() if key not in idle}


def fit_any(data, out, algorithm="CSVPT", **given):
    """`fit`, with settings that are shared between algorithms."""
    arguments = {key: given.pop(key) for key in ("steps", "checkpoint_freq") if key in given}
    return fit(data, out, algorithm=algorithm, **arguments, **usable(algorithm, given))


def new_method(algorithm, backbone, classes="abc", **given):
    """As a new run begins, but in fp32 unless told otherwise."""
    settings = configured(algorithm, **{"backbone": backbone, "precision": "fp32"} | given)
    backbone = load_backbone(backbone, settings.image_size)
    torch.manual_seed(0)
    return find_method(algorithm).for_new_run(backbone, classes, settings)


def clip_config(text=None, **vision):
    tiny = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 3}
    text = {"context_length": 40, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2} | (
        text or {}
    )
    return {"embed_dim": 24, "quick_gelu": True, "vision_cfg": tiny | vision, "text_cfg": text}


def tiny_clip(seed=0, **vision):
    torch.manual_seed(seed)
    return randomise(open_clip.CLIP(**clip_config(**vision)), seed, 0.05).eval()


def tiny_timm(architecture="vit_tiny_patch16_224", **arguments):
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=0, **TIMM_ARGS | arguments)
    return randomise(model, scale=0.1).eval()


def save_clip(folder, seed=0, **vision):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": clip_config(**vision)}))
    save_file(tiny_clip(seed, **vision).state_dict(), folder / "open_clip_model.safetensors")
    return f"open_clip:{folder}"


def save_timm(folder, architecture="vit_tiny_patch16_224", **arguments):
    folder.mkdir(parents=True)
    preprocessing = {"input_size": [3, 32, 32], "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    config = {
        "architecture": architecture,
        "num_classes": 0,
        "model_args": TIMM_ARGS | arguments,
        "pretrained_cfg": preprocessing,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tiny_timm(architecture, **arguments).state_dict(), folder / "model.safetensors")
    return f"timm:{folder}"


def draw_dataset(folder, per_class=10, suffix="png", domains=DOMAINS, seed=0):
    """Noisy images of unlike sizes. The class is a faint tint, so accuracies are not all 1."""
    random = np.random.default_rng(seed)
    for domain in domains:
        for label, name in enumerate(CLASSES):
            (folder / domain / name).mkdir(parents=True)
            for number in range(per_class):
                tint = random.uniform(60, 160, 3) + 70 * (np.arange(3) == 2 - label)
                pixels = tint + random.normal(0, 25, (*random.integers(30, 50, 2), 3))
                image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
                image.save(folder / domain / name / f"{number}.{suffix}")
    return folder


def splits_of(data, test_domain, seed=0):
    """The splits that `fit` makes of a user's own data."""
    return prepare(data, Path("/nowhere"), [test_domain]).checked(configured(), 1, seed=seed).splits


def environment(**changes):
    paths = [str(DOMAINBED), str(ROOT / "tests/holding"), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "OMP_NUM_THREADS": "1",  # sums round by the number of threads, which Ray would set itself
        **{name: str(value) for name, value in changes.items()},
    }


def python(*arguments, status=0, env=None, cwd=None, executable=sys.executable):
    result = subprocess.run(
        [executable, *map(str, arguments)],
        env=environment(**env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == status, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def sweep_arguments(data_dir, out, launcher, algorithms, hparams, steps):
    return [
        *("-m", "domainbed.scripts.sweep", "launch", "--algorithms", *algorithms),
        *("--datasets", "PACS", "--data_dir", str(data_dir), "--output_dir", str(out)),
        *("--command_launcher", launcher, "--n_hparams", "1", "--n_trials", "1"),
        *("--steps", str(steps), "--hparams", json.dumps(hparams)),
        *("--single_test_envs", "--skip_confirmation"),
    ]


def read_records(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def outcomes(folder):
    """A run's records, less its timings and the name of its folder."""
    records = read_records(folder)
    for record in records:
        del record["step_time"], record["mem_gb"], record["args"]["output_dir"]
    return records


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.02)
    return value


def stock_train(*arguments):
    """`python -m domainbed.scripts.train`, in this process, to save its start-up."""
    # Its loaders' workers would be left behind, and take minutes to stop.
    with patch("domainbed.datasets.MultipleDomainDataset.N_WORKERS", 0):
        run_script("domainbed.scripts.train", *arguments)


def run_script(module, *arguments):
    kept = {name: getattr(sys, name) for name in ("stdout", "stderr", "excepthook")}
    with patch.multiple(sys, argv=[module, *map(str, arguments)], **kept):
        runpy.run_module(module, run_name="__main__", alter_sys=True)


def make_job(folder, data, algorithm, hparams, **more):
    """A job's folder as a launcher leaves it, and the job's arguments for stock `train`."""
    given = {"dataset": "PACS", "steps": 4, "algorithm": algorithm} | more
    words = [word for key, value in given.items() for word in f"--{key} {value}".split()]
    words += ["--data_dir", str(data.parent), "--hparams", json.dumps(hparams)]
    command = ["python", "-m", "domainbed.scripts.train", *words, "--output_dir", str(folder)]
    return Job.from_command(shlex.join(command)).write(), words


def stop_after_two_checkpoints(job):
    from domainbed_csvpt.sweep.execution import run_job

    write_records = RunFolder.write_records

    def write_and_stop(run, records):
        write_records(run, records)
        assert len(records) < 2, "stopped"

    with patch.object(RunFolder, "write_records", write_and_stop):
        assert "stopped" in run_job(str(job), False).cause


def finished_jobs(sweep):
    jobs = [done.parent for done in sweep.glob("*/done")]
    return {job.name: (outcomes(job), (job / "model.safetensors").read_bytes()) for job in jobs}


ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
CAN_ISOLATE = bool(shutil.which("unshare") and shutil.which("ip")) and os.geteuid() == 0
needs_namespaces = pytest.mark.skipif(
    not CAN_ISOLATE, reason="a cluster is started only in namespaces: that takes root and iproute2"
)


def play(scenario, sweep):
    """Runs one of clusters.py's scenarios, where nothing but loopback can be reached."""
    # Sockets' paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        result = subprocess.run(
            [*ISOLATED, sys.executable, ROOT / "tests/clusters.py", scenario, sweep, scratch],
            env=environment(RAY_TMPDIR=scratch, CUDA_VISIBLE_DEVICES=""),
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stderr
