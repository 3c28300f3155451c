"""The parts of the command line that typer does not provide by itself."""

import pytest

from domainbed_csvpt.report import output


@pytest.mark.parametrize(
    "words",
    ["--compare A B sweep --compare C D", "sweep --compare=A B --details --compare C D"],
)
def test_compare_takes_two_values_and_may_be_repeated(words, csvpt, monkeypatch):
    seen = []
    monkeypatch.setattr(
        output, "print_report", lambda sweeps, *_, compare, **__: seen.extend([*sweeps, compare])
    )
    csvpt("report", *words.split())
    assert str(seen[0]) == "sweep" and seen[1:] == [[("A", "B"), ("C", "D")]]


@pytest.mark.parametrize("words", ["--compare", "--compare A", "--compare A --compare B"])
def test_compare_refuses_fewer_values(words, csvpt):
    assert "--compare takes two values" in csvpt("report", "sweep", *words.split(), status=2).err


def test_help_has_no_escapes(csvpt):
    shown = csvpt("fit", "--help").out
    assert "[required]" in shown and "\\" not in shown


def test_a_path_in_a_list_that_links_to_itself_is_named(csvpt, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert "leads back to itself" in csvpt("report", tmp_path, tmp_path / "loop", status=2).err


def test_an_unknown_option_gets_one_line(csvpt):
    [line] = csvpt("fit", "--stepz", "3", status=2).err.splitlines()
    assert "--stepz" in line
