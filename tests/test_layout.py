"""The package's structure: imports run one way, and general code names no method."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from support import ROOT

from domainbed_csvpt.methods.registry import built_in

NAME = "domainbed_csvpt"
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
    for path in (ROOT / NAME).rglob("*.py")
}
# A part imports only from its own row and the rows above.
ORDER = [
    {"__version__", "_startup", "checkout", "errors", "files", "overrides"},
    {"config", "plots", "display", "hardware"},
    {"backbones", "toml_files", "templates"},
    {"data"},
    {"model"},
    {"features"},
    {"methods"},
    {"runs"},
    {"training"},
    {"automl"},
    {"sweep"},
    {"explain", "federated"},
    {"report"},
    {"bridge"},
    {"cli"},
]
# These modules import later parts by name, on purpose, and only when those are needed.
BY_NAME = {
    "__init__": {"automl", "methods", "model", "runs", "training"},  # the Python API
    "_startup": {"bridge"},  # after DomainBed's own modules
    "report.stock": {"bridge"},  # for DomainBed's defaults, where there is a checkout
    "sweep.execution": {"bridge", "federated", "explain"},  # the kinds of sweep
}


def imports(module, source):
    """Yield each module that the source imports, by a statement or by a string."""
    package = module.rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{start}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = node.value.partition(":")[0]
            if re.fullmatch(rf"{NAME}(\.\w+)+", name):
                yield name
            elif re.fullmatch(r"\.+\w+(\.\w+)*", name) and name.count(".") <= module.count(".") + 1:
                yield from {resolve_name(name, package)} & SOURCES.keys()


def upward_imports(module, source):
    rank = {part: row for row, parts in enumerate(ORDER) for part in parts}
    own = module.removeprefix(f"{NAME}.")
    used = {name.split(".")[1] for name in imports(module, source) if name.startswith(f"{NAME}.")}
    used = used & rank.keys() - BY_NAME.get(own, set())
    return {
        part
        for part in used
        if rank[part] > (rank[own.split(".")[0]] if "." in own else rank.get(own, 0))
    }


def compared_methods(source):
    """Return the built-in methods that the source compares something with, by name or by class."""
    tests = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Compare | ast.MatchValue | ast.MatchClass)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"))
    ]
    words = {
        getattr(node, field, None)
        for test in tests
        for node in ast.walk(test)
        for field in ("value", "id", "attr")
    }
    return words & built_in().keys()


def test_imports_run_one_way():
    assert {
        module: up for module in SOURCES if (up := upward_imports(module, SOURCES[module]))
    } == {}


def test_no_modules_import_each_other_in_a_circle():
    graph = {
        module: {
            target
            for name in imports(module, source)
            for target in (name, name.rpartition(".")[0])
            if target in SOURCES
        }
        for module, source in SOURCES.items()
        if module.split(".")[1] in ("model", "features", "methods", "runs", "training")
    }
    assert f"{NAME}.methods.base" in graph[f"{NAME}.methods.registry"]
    TopologicalSorter(graph).prepare()


def test_only_the_bridge_has_import_statements_for_domainbed():
    statement = re.compile(r"^ *(from|import) domainbed\b", re.M)
    code = {m: ast.unparse(ast.parse(source)) for m, source in SOURCES.items()}
    assert {module.split(".")[1] for module in code if statement.search(code[module])} == {"bridge"}


def test_no_code_asks_which_method_it_has():
    assert {module: n for module in SOURCES if (n := compared_methods(SOURCES[module]))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from ..cli import fit",
        "import_module('..cli.fit', __package__)",
        f"f('{NAME}.cli.fit:fit')",
    ],
)
def test_an_upward_import_is_caught(line):
    assert upward_imports(f"{NAME}.model.heads", line) == {"cli"}


@pytest.mark.parametrize(
    "line", ["kind is CSVPTFast", "name == 'CSVPTFast'", "issubclass(kind, fast.CSVPTFast)"]
)
def test_a_test_for_a_method_is_caught(line):
    assert compared_methods(line) == {"CSVPTFast"}
