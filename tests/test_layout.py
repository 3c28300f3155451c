import ast
from importlib.util import resolve_name

from support import ROOT

from domainbed_csvpt.methods.registry import built_in

PACKAGE = ROOT / "domainbed_csvpt"
# A part imports only from its own row and the rows above.
ORDER = [
    {"__init__", "_startup", "checkout", "errors", "files", "hardware", "overrides"},
    {"config", "plots", "display"},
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


def imports():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((part, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((part, [*module.split("."), alias.name]) for alias in node.names)


def test_imports_run_one_way():
    rank = {part: row for row, parts in enumerate(ORDER) for part in parts} | {"__version__": 0}
    ours = [(part, name[1]) for part, name in imports() if name[0] == "domainbed_csvpt"]
    assert ("training", "methods") in ours
    assert [(part, used) for part, used in ours if rank[used] > rank[part]] == []


def test_only_the_bridge_imports_domainbed():
    assert {part for part, name in imports() if name[0] == "domainbed"} == {"bridge"}


def test_only_a_methods_own_file_compares_its_name_and_the_product_has_no_mock():
    compared = [
        (path.name, constant.value)
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare | ast.MatchValue)
        for constant in ast.walk(node)
        if isinstance(constant, ast.Constant) and constant.value in built_in()
    ]
    assert compared == [] and "unittest" not in {name[0] for _, name in imports()}
