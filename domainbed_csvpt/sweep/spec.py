"""Reads and checks a sweep file, and applies `--set` to it."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from ..config import HOLDOUT_FRACTION, MOST_JOBS, MOST_STEPS, unknown
from ..data.benchmarks import BENCHMARKS
from ..errors import InputError
from ..methods.search import extremes
from ..methods.settings import no_effect, setting_owners, typed
from ..toml_files import read_toml, validate

Rule = Literal["training-domain", "pooled", "test-domain", "oracle", "leave-one-out", "last"]
Protocol = Literal["leave-one-out", "one-source", "seen-domains"]
Names = Annotated[list[str], Field(min_length=1)]
Count = Annotated[int, Field(gt=0)]
Length = Annotated[int, Field(gt=0, le=MOST_STEPS)]

_LISTS = ("datasets", "algorithms", "selection", "test_domains", "protocols")
_TABLES = ("hparams", "grid", "folders", "search")
DOMAINBEDS_SPACE = "domainbed"  # in [search]: as DomainBed's registry draws it
EVERY_KEY = "all"
_GRID_ARGUMENTS = ("holdout_fraction", "steps")
_KEYS_OF_KIND = {
    "domainbed": {
        "n_hparams",
        "steps",
        "holdout_fraction",
        "skip_model_save",
        "search",
        "halving",
    },
    "federated": {"rounds"},
}
_TRAINING_KEYS = {"algorithms", "test_domains", "n_trials", "checkpoint_freq", "protocols"}
_TRAINING_KEYS |= {"selection"}


class SweepFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    kind: Literal["domainbed", "federated", "distance"] = "domainbed"
    datasets: Names
    algorithms: list[str] = []
    selection: Annotated[list[Rule], Field(min_length=1)] = ["training-domain"]
    test_domains: Names | None = None  # None: each in turn
    n_hparams: Count = 1
    n_trials: Count = 1
    steps: Length | None = None
    rounds: Length | None = None
    protocols: Annotated[list[Protocol], Field(min_length=1)] = ["leave-one-out"]
    checkpoint_freq: Count | None = None
    holdout_fraction: float = Field(default=HOLDOUT_FRACTION, gt=0, lt=1)
    skip_model_save: bool = False
    halving: bool = False
    hparams: dict[str, Any] = {}
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    folders: dict[str, str] = {}
    search: dict[str, Any] = {}

    def settings(self, algorithm: str) -> dict[str, Any]:
        """Return `[hparams]`, updated with the algorithm's own `[hparams.NAME]`."""
        own = _algorithm_tables(self.hparams)
        return {k: v for k, v in self.hparams.items() if k not in own} | own.get(algorithm, {})

    def spaces(self, algorithm: str) -> dict[str, Any]:
        """Return the algorithm's search spaces. Its own tables override those for all."""
        own = _search_tables(self.search)
        fixed = _algorithm_tables(self.hparams).get(algorithm, {})
        shared = {k: v for k, v in self.search.items() if k not in own and k not in fixed}
        return shared | own.get(algorithm, {})

    def extremes(self, algorithm: str) -> list[dict[str, Any]]:
        """Return the algorithm's settings with each choice or bound of its search in turn."""
        spaces = self.spaces(algorithm).items()
        ends = {key: extremes(space, key) for key, space in spaces if space != DOMAINBEDS_SPACE}
        base = {key: values[-1] for key, values in ends.items()} | self.settings(algorithm)
        return [base, *(base | {key: value} for key in ends for value in ends[key])]

    def refuse_ignored(
        self, algorithm: str, without_effect: Callable[[dict[str, Any]], set[str]]
    ) -> None:
        """Raise if a setting in the algorithm's own table has no effect on any of its jobs."""
        keys = set(_algorithm_tables(self.hparams).get(algorithm, {}))
        for _, point in self.points() if keys else ():
            keys = keys.intersection(*map(without_effect, point.extremes(algorithm)))
        if keys:
            raise InputError(f"[hparams.{algorithm}]: {no_effect(min(keys), algorithm)}")

    def folder_of(self, dataset: str, data_dir: Path | None) -> Path:
        """Return a dataset's folder, for the kinds of sweep that do not use DomainBed."""
        if dataset in self.folders:
            return Path(self.folders[dataset])
        if dataset not in BENCHMARKS:
            raise InputError(unknown("dataset", dataset, [*BENCHMARKS, *self.folders]))
        if data_dir is None:
            raise InputError(f"give --data-dir, the folder that holds {dataset}")
        BENCHMARKS[dataset].check_folder(folder := data_dir / BENCHMARKS[dataset].folder)
        return folder

    def check_size(self, test_sets: int) -> None:
        """Raise if there are too many jobs. `test_sets` counts the sets of test domains."""
        sizes = [len(self.algorithms), self.n_trials, self.n_hparams, *map(len, self.grid.values())]
        if (count := test_sets * math.prod(sizes)) > MOST_JOBS:
            raise InputError(
                f"this sweep has {count:,} jobs or more, and the limit is {MOST_JOBS:,}: "
                "lower n_hparams or n_trials, or shrink the grid"
            )

    def left_out(self, wanted: Collection[int], n_domains: int) -> list[list[int]]:
        """Return the domains that each job leaves out of training."""
        everything = range(n_domains)
        by_protocol: dict[str, list[list[int]]] = {
            "leave-one-out": [[i] for i in sorted(wanted)],
            "one-source": [
                [i for i in everything if i != s] for s in everything if {*wanted} - {s}
            ],
            "seen-domains": [[]],
        }
        found = (tuple(tests) for protocol in self.protocols for tests in by_protocol[protocol])
        # With two domains, the first two protocols give the same jobs.
        return [list(tests) for tests in dict.fromkeys(found)]

    def points(self) -> Iterator[tuple[str, "SweepFile"]]:
        """Yield each grid point's folder name and sweep. With no grid, the one name is empty."""
        keys = sorted(self.grid)
        for values in product(*(self.grid[key] for key in keys)):
            point = dict(zip(keys, values, strict=True))
            name = ",".join(f"{key}={quote(str(value), safe='')}" for key, value in point.items())
            arguments = {key: point.pop(key) for key in _GRID_ARGUMENTS if key in point}
            changes = arguments | {"hparams": self.hparams | point, "grid": {}}
            yield name, validate(SweepFile, self.model_dump() | changes, "grid")

    def distinct_points(
        self,
        algorithm: str,
        ignored: Callable[[dict[str, Any]], Collection[str]],
        *,
        steps: bool = True,
    ) -> Iterator[tuple[str, "SweepFile"]]:
        """Yield the grid points, but only the first of those that differ in ignored settings."""
        seen = set()
        for name, point in self.points():
            unused = ignored(given := point.settings(algorithm))
            used = {key: value for key, value in given.items() if key not in unused}
            key = json.dumps([used, steps and point.steps, point.holdout_fraction], sort_keys=True)
            if key not in seen:
                seen.add(key)
                yield name, point


def read_sweep_file(path: Path, overrides: Mapping[str, str]) -> SweepFile:
    content = read_toml(path)
    if invalid := [key for key in _TABLES if not isinstance(content.setdefault(key, {}), dict)]:
        raise InputError(
            f"{path}: {invalid[0]} should be a table, which begins with [{invalid[0]}]"
        )
    _refuse_misplaced(content, path)
    for name, folder in content["folders"].items():
        if isinstance(folder, str):
            content["folders"][name] = str(path.absolute().parent / Path(folder).expanduser())
    own = _algorithm_tables(content["hparams"])
    if invalid := [name for name in own if name not in content.get("algorithms", [])]:
        raise InputError(f"{path}: [hparams.{invalid[0]}] names none of the file's algorithms")
    _check_search(content, path)
    for key, text in overrides.items():
        _override(content, key, text)
    searches = [content["search"], *_search_tables(content["search"]).values()]
    for table, key in product([*own.values(), *searches], [*overrides, *content["grid"]]):
        table.pop(key, None)  # what is set or varied holds for every algorithm
    if not content["search"]:
        del content["search"]
    sweep = validate(SweepFile, content, str(path))
    _refuse_other_kinds(sweep, path)
    sweep.check_size(len(sweep.datasets))
    for key, values in [*sweep.grid.items(), *((key, content.get(key, [])) for key in _LISTS)]:
        counts = Counter(texts := [repr(float(v) if type(v) is int else v) for v in values])
        if twice := [v for v, text in zip(values, texts, strict=True) if counts[text] > 1]:
            raise InputError(f"{path}: {key} has {twice[0]!r} twice")
    return sweep


def _algorithm_tables(hparams: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    settings = setting_owners(federated=True)
    return {k: v for k, v in hparams.items() if isinstance(v, dict) and k not in settings}


def _search_tables(search: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the [search.NAME] tables, as distinct from the tables that hold bounds."""
    tables = {name: table for name, table in search.items() if isinstance(table, dict)}
    settings = setting_owners(federated=True)
    return {
        name: table
        for name, table in tables.items()
        if name not in settings and not any(key.endswith("uniform") for key in table)
    }


def _check_search(content: dict[str, Any], path: Path) -> None:
    search, own = content["search"], _search_tables(content["search"])
    if invalid := [name for name in own if name not in content.get("algorithms", [])]:
        raise InputError(f"{path}: [search.{invalid[0]}] names none of the file's algorithms")
    if search and "n_hparams" not in content and content.get("kind", "domainbed") == "domainbed":
        raise InputError(f"{path}: [search] needs n_hparams, such as 8: the first is the defaults")
    levels = [({k: v for k, v in search.items() if k not in own}, content["hparams"])]
    levels += [(table, content["hparams"].get(name, {})) for name, table in own.items()]
    for spaces, fixed in levels:
        for key, space in spaces.items():
            if key in fixed or key in content["grid"]:
                raise InputError(f"{path}: {key} is under [search], and has a value too: keep one")
            if key == EVERY_KEY and space != DOMAINBEDS_SPACE:
                raise InputError(f'{path}: under [search], all can only be "{DOMAINBEDS_SPACE}"')
            if space != DOMAINBEDS_SPACE:
                extremes(space, key)


def _refuse_other_kinds(sweep: SweepFile, path: Path) -> None:
    trains = sweep.kind != "distance"
    own = _KEYS_OF_KIND[sweep.kind] | _TRAINING_KEYS if trains else set()
    others = _TRAINING_KEYS.union(*_KEYS_OF_KIND.values()) - own
    given = {*sweep.model_fields_set, *sweep.grid}
    if invalid := sorted(given & others) or ([] if trains else list(sweep.grid)):
        hint = ": its length is rounds" if invalid[0] == "steps" and trains else ""
        raise InputError(f'{path}: a sweep of the kind "{sweep.kind}" has no {invalid[0]}{hint}')
    if sweep.kind == "domainbed" and "seen-domains" in sweep.protocols:
        raise InputError(f'{path}: the protocol seen-domains needs kind = "federated"')
    if "leave-one-out" in sweep.selection and sweep.kind != "domainbed":
        raise InputError(f"{path}: a federated sweep has no leave-one-out selection")
    if "leave-one-out" in sweep.selection and "leave-one-out" not in sweep.protocols:
        raise InputError(f"{path}: leave-one-out selection needs the leave-one-out protocol")
    if sweep.halving and (lost := sorted({"oracle", "leave-one-out", "last"} & {*sweep.selection})):
        raise InputError(f"{path}: {lost[0]} selection needs whole runs, which halving cuts short")
    if trains and not sweep.algorithms:
        raise InputError(f'{path}: it needs a line like algorithms = ["NAME"]')


def _refuse_misplaced(content: dict[str, Any], path: Path) -> None:
    for key in content.keys() & setting_owners(federated=True).keys():
        raise InputError(f"{path}: {key} is a setting, and goes under [hparams]")
    for table in _TABLES:
        for key in content[table].keys() & SweepFile.model_fields.keys():
            if table == "search":
                raise InputError(f"{path}: {key} is under [search], which draws only settings")
            if table != "grid" or key not in _GRID_ARGUMENTS:
                raise InputError(f"{path}: {key} is under [{table}]: move it above the tables")
    for key in content["grid"].keys() & {*content, *content["hparams"]}:
        raise InputError(f"{path}: {key} has a value of its own and values under [grid]: keep one")


def _override(content: dict[str, Any], key: str, text: str) -> None:
    table, _, name = key.partition(".") if "." in key else ("", "", key)
    if table not in ("", *_TABLES) or table == "search" or (not table and key in _TABLES):
        raise InputError(f"--set {key}: write KEY, grid.KEY or folders.NAME before the =")
    if table == "folders":
        content["folders"][name] = str(Path(text).expanduser().absolute())
    elif table == "grid" or name in content["grid"]:
        content["grid"][name] = [_typed(name, item) for item in _items(text)]
    elif name in _LISTS:
        content[name] = _items(text)
    else:
        place = content if name in SweepFile.model_fields else content["hparams"]
        place[name] = _typed(name, text)


def _items(text: str) -> list[str]:
    """Split `a,b`, or a list in TOML's syntax, into its items."""
    items = text.removeprefix("[").removesuffix("]").split(",")
    return [item.strip().strip("\"'") for item in items if item.strip()]


def _typed(key: str, text: str) -> Any:
    """Parse a value of `--set`. An invalid one stays text, and is refused when it is checked."""
    if key in setting_owners(federated=True):
        return typed({key: text})[key]
    for kind in (int, float, bool):
        try:
            return TypeAdapter(kind).validate_python(text)
        except ValidationError:
            continue
    return text
