"""The guide's commands and code run as they are written, but on a tiny backbone."""

import re
import shlex
import shutil
from pathlib import Path

from support import ROOT, draw_dataset


def test_the_guide_goes_from_a_folder_to_a_shipped_model(
    csvpt, clip, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    photos = draw_dataset(tmp_path / "photos", suffix="jpg")
    site = (photos / "art").rename("site")
    Path("new").mkdir()
    for path in site.glob("*/*"):
        shutil.copy(path, f"new/{path.parent.name}{path.name}")
    guide, printed = (ROOT / "docs/guide.md").read_text(), []
    for line in re.findall(r"^csvpt ([^>\n]*)", guide, re.M):
        command = shlex.split(line.replace("--minutes 5", "--minutes 0.5"))
        tiny = ["--set", f"backbone={clip}"] if command[0] in ("doctor", "auto") else []
        csvpt(*command, *tiny)
    for code in re.findall(r"```python\n(.*?)```", guide, re.S):
        exec(code.replace("minutes=5", f"minutes=0.5, backbone={clip!r}"), {})
        printed.append(sorted(re.findall(r"^new.*", capsys.readouterr().out, re.M)))
    with_torch, with_onnxruntime = printed
    assert len(with_torch) == 30 and with_onnxruntime == with_torch
