import shutil
import site
import subprocess

import pytest
from support import HAS_DOMAINBED, ROOT, needs_domainbed, python

IS_REGISTERED = """
from domainbed import hparams_registry, command_launchers, algorithms
assert issubclass(algorithms.get_algorithm_class("CSVPT"), algorithms.Algorithm)
assert algorithms.ALGORITHMS.count("CSVPT") == 1 and "csvpt" in command_launchers.REGISTRY
assert hparams_registry.default_hparams("CSVPT", "PACS")["n_prompts"] == 10
"""


def with_libraries(code):
    """`code`, able to import our dependencies, but with none of their .pth files run."""
    return f"import sys; sys.path += {site.getsitepackages()!r}\n{code}"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project as a git repository, with its sdist and the wheel built from that."""
    folder = tmp_path_factory.mktemp("project")
    junk = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "results")
    shutil.copytree(ROOT, folder, ignore=junk, dirs_exist_ok=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *command], cwd=folder, check=True)
    python("-m", "build", "--no-isolation", folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "editable"])
def test_installed_any_way_the_hook_is_active_and_python_starts_without_torch(
    way, source, tmp_path
):
    what = {
        "wheel": [*source.glob("dist/*.whl")],
        "sdist": [*source.glob("dist/*.tar.gz")],
        "git": [f"git+{source.as_uri()}"],
        "editable": ["--editable", source],
    }[way]
    python("-m", "venv", "--without-pip", tmp_path / "venv")
    there = {"executable": tmp_path / "venv/bin/python", "cwd": tmp_path}
    pip = ["-m", "pip", "--python", there["executable"]]
    python(*pip, "install", "--no-deps", *what)
    assert len(list(tmp_path.glob("venv/lib/*/site-packages/domainbed_csvpt.start"))) == 1
    light = """
import sys
ours = sorted(name for name in sys.modules if name.startswith("domainbed"))
assert ours == ["domainbed_csvpt", "domainbed_csvpt._startup"] and "torch" not in sys.modules
assert sys.modules["domainbed_csvpt._startup"].installed()
print(sys.modules["domainbed_csvpt"].__file__)
"""
    registered = with_libraries(IS_REGISTERED) if HAS_DOMAINBED else ""
    result = python("-c", light + registered, **there)
    assert result.stdout.startswith(str(source if way == "editable" else tmp_path))
    python(*pip, "uninstall", "--yes", "domainbed-csvpt")
    assert not python("-c", "pass", **there).stderr


def test_the_start_file_names_the_function_that_the_pth_file_calls():
    entry = (ROOT / "domainbed_csvpt.start").read_text().strip()
    code = (
        "import pkgutil, domainbed_csvpt._startup as s\nassert not s.installed()\n"
        f"for _ in range(2): pkgutil.resolve_name({entry!r})()\n"
        "print(sum(isinstance(finder, s._Finder) for finder in s.sys.meta_path))"
    )
    assert python("-S", "-c", code, cwd=ROOT).stdout == "1\n"


@needs_domainbed
@pytest.mark.parametrize(
    "imports",
    [
        "import domainbed_csvpt.bridge",
        "import domainbed.algorithms, domainbed.hparams_registry, domainbed_csvpt.bridge",
        "import domainbed_csvpt.bridge.algorithms",
    ],
)
def test_registering_by_hand_works_in_any_order(imports):
    assert not python("-S", "-c", with_libraries(imports + IS_REGISTERED), cwd=ROOT).stderr


@pytest.fixture
def fork(tmp_path):
    """The least that passes for a DomainBed, and a way to run code on it."""
    (tmp_path / "domainbed").mkdir()
    (tmp_path / "domainbed/__init__.py").touch()

    def run(files, code, **env):
        for name, text in files.items():
            (tmp_path / "domainbed" / name).parent.mkdir(exist_ok=True)
            (tmp_path / "domainbed" / name).write_text(text)
        return python("-c", f"from domainbed import algorithms\n{code}", cwd=tmp_path, env=env)

    return run


ERM_ONLY = "class Algorithm: pass\nALGORITHMS = ['ERM']\n"


def test_csvpt_disable_leaves_domainbed_untouched(fork):
    result = fork({"algorithms.py": ERM_ONLY}, "print(algorithms.ALGORITHMS)", CSVPT_DISABLE=1)
    assert (result.stdout, result.stderr) == ("['ERM']\n", "")


def test_a_name_that_the_users_fork_defines_stays_theirs(fork):
    files = {
        "algorithms.py": ERM_ONLY + "class VPT(Algorithm): theirs = True",
        "hparams_registry.py": "def _hparams(algorithm, dataset, random_seed): return {}",
    }
    code = (
        "from domainbed.hparams_registry import _hparams\n"
        "assert algorithms.VPT.theirs and not _hparams('VPT', 'PACS', 0)\n"
        "assert algorithms.CSVPT and _hparams('CSVPT', 'PACS', 0)"
    )
    assert "has the algorithm VPT itself" in fork(files, code).stderr


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"algorithms.py": "ALGORITHMS = ['ERM']"}, "has no attribute 'Algorithm'"),
        ({"algorithms/__init__.py": ERM_ONLY}, "SWAD and MIRO fork"),
    ],
)
def test_a_failure_to_register_is_reported_and_leaves_domainbed_working(files, message, fork):
    result = fork(files, "print(algorithms.ALGORITHMS)")
    assert result.stdout == "['ERM']\n" and message in result.stderr
