"""Prints the lowest version that pyproject.toml admits of each library, as pip's constraints."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = {name: own for name, own in project["optional-dependencies"].items() if name != "test"}
for requirement in [*project["dependencies"], *(r for own in extras.values() for r in own)]:
    print("{}=={}".format(*re.match(r"([\w-]+)\S*?>=([\d.]+)", requirement).groups()))
