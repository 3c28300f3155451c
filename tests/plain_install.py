"""Runs every command, and each kind of backbone, in an install that has no extras.

`make test-plain` runs this. It imports nothing that a plain install lacks, not even pytest.
"""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import open_clip
from safetensors.torch import save_file

from domainbed_csvpt.cli.commands import main
from domainbed_csvpt.cli.demo_shapes import draw_shapes

CLIP = "--set backbone=open_clip:clip"
FIT = f"--test-domain striped --steps 2 --set batch_size=2 {CLIP}"
IMAGE = "data/flat/star/000.png"
SWEEP = """kind = "federated"
datasets = ["Shapes"]
algorithms = ["PromptFL"]
rounds = 1
test_domains = ["flat"]
folders = { Shapes = "data" }
hparams = { backbone = "open_clip:clip", n_clients = 3, n_context = 2 }
"""
# Each command line, its exit status, and a text that it must print.
CHECKS = [
    (f"doctor data {CLIP}", 0, "4 domains"),
    (f"fit data --out runs/a {FIT}", 0, "The model is in"),
    (f"fit data --out runs/b --algorithm VPT {FIT}", 0, "The model is in"),
    ("report runs --compare CSVPT VPT", 0, "CSVPT - VPT"),
    ("report runs --format html", 0, "<table"),
    (f"auto data --out auto --minutes 0.2 --test-domain flat {CLIP}", 0, "card.html"),
    ("evaluate auto data/flat", 0, "balanced"),
    (f"predict auto {IMAGE} --json", 0, "probabilities"),
    ("check auto data/flat --json", 0, "expected_accuracy"),
    ("adapt auto --out adapted --labelled data/flat", 0, ""),
    ("export auto --out shipped", 0, "shipped"),
    (f"federate data --out fed --rounds 1 --set n_clients=4 --set n_context=2 {CLIP}", 0, "bytes"),
    ("sweep sweep.toml --out sweep", 0, ""),
    ("resume sweep", 0, "are done"),
    ("distance few --set backbone=timm:resnet18.a1_in1k --set image_size=64", 0, "Cosine"),
    ("auto --classes star,square --out names --set backbone=siglip-b16", 0, "card.html"),
    (f"predict names {IMAGE}", 0, "\tstar\t"),
    ("demo --data few --card card.html", 0, "card.html"),
    # These need an extra, and must say which.
    ("export auto --out model.onnx", 2, '".[onnx]"'),
    (f"explain runs/a --image {IMAGE} --out figure.png", 2, '".[plots]"'),
    ("flower client", 2, '".[flwr]"'),
]


def run(line):
    sys.argv, output = ["csvpt", *line.split()], io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            main()
    except SystemExit as stop:
        return stop.code or 0, output.getvalue()


def write_inputs():
    draw_shapes(Path("data"), per_class=4)
    draw_shapes(Path("few"), per_class=2)
    Path("sweep.toml").write_text(SWEEP)
    vision = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2}
    text = {"context_length": 40, "width": 16, "heads": 2, "layers": 1}
    config = {"embed_dim": 24, "vision_cfg": vision, "text_cfg": text}
    Path("clip").mkdir()
    Path("clip/open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), "clip/open_clip_model.safetensors")


if __name__ == "__main__":
    usage = subprocess.check_output([Path(sys.executable).with_name("csvpt"), "--help"], text=True)
    commands = set(re.findall(r"^  (\w+)", usage.partition("Commands:")[2], re.M))
    assert commands == {line.split()[0] for line, _, _ in CHECKS}, commands
    with TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["CSVPT_CACHE"] = str(Path(scratch, "cache"))
        write_inputs()
        for line, status, text in [*((f"{c} --help", 0, "Usage") for c in commands), *CHECKS]:
            found, output = run(line)
            assert found == status and text in output, f"csvpt {line}: status {found}\n{output}"
    print(f"All {len(commands)} commands ran in a plain install.")
