"""Folders and CSV files as people really have them."""

import csv
import os
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CLASSES, DOMAINS

from domainbed_csvpt.data.benchmarks import BENCHMARKS
from domainbed_csvpt.data.reading import list_data
from domainbed_csvpt.errors import InputError

LITTER = [".DS_Store", "._x.jpg", "__MACOSX/a/._0.png", "__MACOSX/0.png", "Thumbs.db", "notes.txt"]
LITTER += [".ipynb_checkpoints/0-checkpoint.png", "@eaDir/0.png/thumbnail.jpg", "desktop.ini"]
NAMES = ["dog", "Great Dane", "caf\u00e9", "\u72ac", "\u0643\u0644\u0628", "=1+1", "<b>", "x; y"]


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def lay_out(root, pattern="{d}/{c}/{n}.png"):
    names = [pattern.format(d=d, c=c, n=n) for d in DOMAINS for c in CLASSES for n in range(2)]
    return touch(root, *names)


def contents(data):
    domains, classes = list_data(data)
    return [
        (domain.name, classes[label], Path(path).name)
        for domain in domains
        for path, label in zip(domain.paths, domain.labels, strict=True)
    ]


CLEAN = [(d, c, f"{n}.png") for d in DOMAINS for c in CLASSES for n in range(2)]


@given(
    held=st.dictionaries(st.sampled_from(NAMES), st.sets(st.sampled_from(NAMES)), min_size=1),
    files=st.sets(st.sampled_from(["a.jpg", "B.JPEG", "c d.Png", "\u00e9.webp"]), min_size=1),
    litter=st.lists(st.tuples(st.integers(0, 2), st.sampled_from(LITTER))),
)
def test_every_image_gets_its_folders_names_whatever_lies_around(
    held, files, litter, tmp_path_factory
):
    expected = sorted((d, c, f) for d in held for c in {"cat", "dog", *held[d]} for f in files)
    root = touch(tmp_path_factory.mktemp("data"), *(Path(*parts) for parts in expected))
    touch(root, *(Path(*expected[0][:depth], name) for depth, name in litter))
    assert contents(root) == expected


@pytest.mark.parametrize(
    "pattern",
    ["{d}/{d}/{c}/{n}.png", "{d}/images/{c}/{n}.png", "{d}/{c}/{c}/{n}.png", "{d}/{c}/x/{n}.png"],
)
def test_an_archives_extra_level_is_read_through(pattern, tmp_path):
    assert contents(lay_out(tmp_path, pattern)) == CLEAN


def test_one_domain_with_an_extra_level_and_one_with_a_single_nested_class(tmp_path):
    lay_out(tmp_path)
    (tmp_path / "art").rename(tmp_path / "inner")
    (tmp_path / "inner").rename(touch(tmp_path / "art", "readme.txt") / "v2")
    touch(tmp_path, "toy/red/monday/0.png", "toy/red/tuesday/1.png")
    assert contents(tmp_path) == [*CLEAN, ("toy", "red", "0.png"), ("toy", "red", "1.png")]


@pytest.mark.parametrize(
    ("given_path", "beside"),
    [
        ("outer", []),
        ("", []),
        ("outer", ["outer/run/confusion.png", "outer/docs/a.txt"]),
        ("outer", ["outer/photos/art/cover.png"]),
        ("outer/photos/art", []),
        ("outer/photos/art/red", []),
    ],
)
def test_a_path_at_the_wrong_level_is_refused_with_the_path_to_use(given_path, beside, tmp_path):
    right = lay_out(touch(tmp_path, *beside) / "outer/photos")
    with pytest.raises(InputError, match=rf"pass {right}[ ,]"):
        list_data(tmp_path / given_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["art/stray.png"], "stray.png is in no class folder"),
        (["art/empty/a.txt"], "empty holds no images"),
        (["docs/a.txt"], "docs holds no images"),
        (["runs/plots/loss.png"], "runs shares no class"),
        ([f"toy/{s}/{c}/0.png" for s in ("train", "val") for c in CLASSES], "further folders"),
        (["Art/red/0.png"], "domains 'Art' and 'art' look alike"),
        ([os.fsdecode(b"art/caf\xe9/0.png")], "not UTF-8"),
    ],
)
def test_an_unclear_layout_is_refused_with_its_cause(names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        list_data(touch(lay_out(tmp_path), *names))


def test_splits_in_every_domain_are_not_taken_for_domains_or_classes(tmp_path):
    for split in ("train", "test"):
        lay_out(tmp_path, "{d}/" + split + "/{c}/{n}.png")
    with pytest.raises(InputError, match="list the images in a CSV"):
        list_data(tmp_path)


def test_a_link_that_loops_is_refused(tmp_path):
    (lay_out(tmp_path) / "art/red/again").symlink_to(tmp_path / "art/red")
    with pytest.raises(InputError, match="link back"):
        list_data(tmp_path)


@pytest.mark.parametrize(
    "pair",
    [
        ("dog", "Dog"),
        ("dog", "dog "),
        ("dog", "dog."),
        ("dog", "**dog**"),
        ("dog", "dog\x7f"),
        ("dog", "d\u043eg"),
        ("dog", "dog\u200b"),
        ("dog", "\uff44\uff4f\uff47"),
        ("caf\u00e9", "cafe"),
        ("hot dog", "hotdog"),
        ("t-shirt", "T_Shirt"),
    ],
)
def test_names_that_look_alike_never_become_two_classes(pair, tmp_path):
    touch(lay_out(tmp_path), f"art/{pair[0]}/0.png", f"photo/{pair[1]}/0.png")
    with pytest.raises(InputError, match="look alike"):
        list_data(tmp_path)


def test_names_that_a_domain_tells_apart_by_an_accent_or_a_sign_are_two(tmp_path):
    names = ["ma", "m\u00e1", "-1", "1"]
    assert list_data(touch(tmp_path, *(f"a/{name}/0.png" for name in names)))[1] == sorted(names)


def table(data, delimiter=",", **dialect):
    with (data / "list.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, **{"lineterminator": "\n"} | dialect)
        writer.writerow(["path", "label", "domain"])
        writer.writerows([f"{d}/{c}/{name}", c, d] for d, c, name in reversed(CLEAN))
    return (data / "list.csv").read_bytes().decode()


@pytest.mark.parametrize(
    "save",
    [
        lambda data: table(data),
        lambda data: "\ufeff" + table(data, lineterminator="\r\n"),
        lambda data: table(data, lineterminator="\r"),
        lambda data: table(data, ";", quoting=csv.QUOTE_ALL),
        lambda data: "Birds of 2024,,\n# exported today\n\n" + table(data),
        lambda data: "sep=;\r\n" + table(data, ";") + ";;\n\n",
        lambda data: table(data, "\t").replace("/", "\\"),
        lambda data: (
            table(data).replace("path,label,domain", "Path,LABEL,Domain").replace(",", ", ")
        ),
        lambda data: "".join(f"note,{line},,\n" for line in table(data).splitlines()),
        lambda data: table(data).replace("\nart/", f"\n{data}/art/"),
    ],
)
def test_a_csv_as_spreadsheets_save_it_gives_what_the_folder_gives(save, tmp_path):
    (tmp_path / "saved.csv").write_bytes(save(lay_out(tmp_path)).encode())
    assert contents(tmp_path / "saved.csv") == contents(tmp_path) == CLEAN


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: (text + "x,caf\u00e9,art").encode("cp1252"), "not UTF-8"),
        (lambda text: text.replace("label", "class").encode(), "begins with 'path,class,domain'"),
        (lambda text: text.partition("\n")[0].encode(), "lists no images"),
        (lambda text: (text + "art/gone.png,red,art").encode(), r"gone.png \(line 26\)"),
        (lambda text: (text + "art/./red/0.png,blue,art").encode(), "lines 21 and 26 both"),
        (lambda text: text.replace("red,art", ",art").encode(), "line 20 has no label"),
        (lambda text: text.replace("red,art", "red, dark,art").encode(), "more cells"),
        (lambda text: text.replace("red,art", '"red,art', 1).encode(), "stray quote"),
        (lambda text: text.replace("red,art", '"r\ned",art', 1).encode(), "line break"),
        (lambda text: text.replace("red,art", "Red,art", 1).encode(), "look alike"),
    ],
)
def test_a_csv_that_is_unclear_is_refused_with_its_cause(save, message, tmp_path):
    (tmp_path / "saved.csv").write_bytes(save(table(lay_out(tmp_path))))
    with pytest.raises(InputError, match=message):
        list_data(tmp_path / "saved.csv")


def test_a_csvs_accent_is_one_letter_however_it_was_typed(tmp_path):
    text = (
        table(lay_out(tmp_path)).replace(",red,", ",r\u00e9d,", 3).replace(",red,", ",re\u0301d,")
    )
    (tmp_path / "saved.csv").write_bytes(text.encode())
    assert list_data(tmp_path / "saved.csv")[1] == ["blue", "green", "r\u00e9d"]


@pytest.fixture
def doctor(csvpt, clip, monkeypatch):
    for slow in ("_hook", "_domainbed"):  # each starts a Python, and has a test of its own
        monkeypatch.setattr(f"domainbed_csvpt.cli.doctor_setup.{slow}", str)
    return lambda data, **more: csvpt("doctor", data, "--set", f"backbone={clip}", **more).out


def test_doctor_prints_counts_faults_and_leaks(doctor, own_data):
    shutil.rmtree(own_data / "art/red")
    shutil.copy(own_data / "art/blue/3.png", own_data / "photo/blue/copy.png")
    touch(own_data, "sketch/red/bad.jpg", "sketch/red/raw.NEF", "sketch/red/.DS_Store")
    out = doctor(own_data, status=2)
    assert re.search(r"^blue +10 +10 +11 +10\ngreen.*\nred +0 +10 +10 +10$", out, re.M)
    assert re.search(r"^leak .*art/blue/3.png and .*photo/blue/copy.png$", out, re.M)
    assert re.search(r"^unreadable .*bad.jpg", out, re.M)
    assert re.search(r"^ignored +1 .nef$", out, re.M)


def test_the_known_sizes_add_up_to_the_published_ones():
    totals = [sum(benchmark.sizes.values()) for benchmark in BENCHMARKS.values()]
    assert totals == [9991, 10729, 15588, 24330, 586575]
    assert sum(BENCHMARKS["TerraIncognita"].other_sizes.values()) == 24788


def test_doctor_says_how_each_benchmark_differs(doctor, tmp_path):
    pacs = BENCHMARKS["PACS"]
    for domain, size in pacs.sizes.items():
        touch(tmp_path / "PACS" / domain, *(f"{pacs.classes[n % 7]}/{n}.jpg" for n in range(size)))
    touch(tmp_path / "terra_incognita", "location_38/cat/0.jpg", "location_38/yeti/0.jpg")
    out = doctor(tmp_path)
    assert re.search(r"^PACS +complete: 4 domains, 7 classes, 9,991 images\nVLCS +not", out, re.M)
    [terra] = re.findall(r"^TerraIncognita +DIFFERS.*", out, re.M)
    for finding in ("24,788", "lacks the domains location_100", "extra classes yeti", "not 9,736"):
        assert finding in terra
    assert all(domain.as_domainbed for domain in list_data(tmp_path / "PACS")[0])
