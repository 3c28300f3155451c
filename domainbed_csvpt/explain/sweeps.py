"""Runs sweep files of the kind "distance": one pass over each dataset, with no job folders."""

from urllib.parse import quote

from ..display import visible
from ..files import write_whole
from ..methods.base import Method
from ..methods.settings import configure
from ..plots import require_matplotlib
from ..sweep.jobs import Job
from ..sweep.runner import Sweep
from .distances import FILE_ENDING, heat_map, measure


class DistanceSweep(Sweep):
    def plan(self) -> list[Job]:
        self._settings = configure(Method, self.spec.hparams)
        require_matplotlib()
        self._folders = {n: self.spec.folder_of(n, self.data_dir) for n in self.spec.datasets}
        return []

    def describe(self) -> str:
        return "\n".join(
            visible(f"{name}: one pass of {self._settings.backbone} over {folder}")
            for name, folder in self._folders.items()
        )

    def run(self, launcher: str) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        for name, folder in self._folders.items():
            distances = measure(folder, self._settings, name)
            path = self.out / (quote(name, safe="") + FILE_ENDING)
            write_whole(path, distances.as_json().encode())
            write_whole(path.with_suffix(".png"), heat_map(distances, "png"))
            distances.show(as_json=False)
