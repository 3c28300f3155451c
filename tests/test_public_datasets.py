"""Folders and label files in the layouts that public datasets have."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import CLASSES, draw_dataset, fit_any, read_records
from test_folders import touch

from domainbed_csvpt import fit
from domainbed_csvpt.cli.options import named_columns
from domainbed_csvpt.data.reading import list_data
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.training.prepare import prepare

PETS = ("cat", "dog")


def lay_out(root, *patterns):
    return touch(root, *(p.format(c=c, n=n) for p in patterns for c in PETS for n in range(2)))


def labelled(data, columns=None, **more):
    domains, classes = list_data(data, columns or {}, **more)
    return sorted(
        (Path(path).name, classes[label])
        for domain in domains
        for path, label in zip(domain.paths, domain.labels, strict=True)
    )


CLEAN = [(f"{c}{n}.png", c) for c in PETS for n in range(2)]


def sources_and_tests(data, *tests, columns=None):
    found = prepare(data, Path("/nowhere"), tests, columns)
    sizes = [(domain.name, len(domain.paths)) for domain in found.domains]
    return [s for i, s in enumerate(sizes) if i not in found.tests], [sizes[i] for i in found.tests]


@pytest.mark.parametrize(
    "names",
    [
        ("train", "valid", "test"),
        ("Training", "Validation", "Testing"),
        ("seg_train", "seg_val", "seg_test"),
        ("TrainSet", "devset", "Test Set"),
        ("train2017", "val2017", "test2017"),
        ("1_train", "2_val", "3_eval"),
    ],
)
def test_train_and_valid_are_one_source_and_test_is_only_scored(names, tmp_path):
    lay_out(tmp_path, *(name + "/{c}/{n}.png" for name in names))
    expected = [("+".join(sorted(names[:2])), 8)], [(names[2], 4)]
    assert sources_and_tests(tmp_path) == sources_and_tests(tmp_path, columns={}) == expected
    assert sources_and_tests(tmp_path, names[1])[0] == [(names[0], 4)]


def test_places_are_not_splits_and_a_place_beside_splits_needs_a_choice(tmp_path):
    places = lay_out(tmp_path / "a", "train_station/{c}/{n}.png", "airport/{c}/{n}.png")
    assert sources_and_tests(places) == ([("airport", 4), ("train_station", 4)], [])
    assert sources_and_tests(
        lay_out(places, "test/{c}/{n}.png", "port/{c}/0.png", "bay/{c}/0.png")
    )[1] == [("test", 4)]
    mixed = lay_out(tmp_path / "b", *(d + "/{c}/{n}.png" for d in ("train", "test", "oslo")))
    with pytest.raises(InputError, match="--test-domain oslo"):
        sources_and_tests(mixed)
    assert sources_and_tests(mixed, "oslo")[0] == [("train", 4)]


def test_fit_learns_nothing_from_the_test_split(small, tmp_path):
    data = draw_dataset(tmp_path / "data", domains=["train", "valid", "test"])
    fit(data, tmp_path / "one", steps=3, **small)
    shutil.rmtree(data / "test" / CLASSES[0])
    fit(data, tmp_path / "two", steps=3, **small)
    one, two = (read_records(tmp_path / run)[-1] for run in ("one", "two"))
    assert one["hparams"]["domain_names"] == ["test", "train+valid"]
    assert one["args"]["test_envs"] == [0] and one["loss"] == two["loss"]


@pytest.mark.parametrize(
    ("sites", "expected"),
    [
        (None, ([("train+valid", 4)], [("test", 2)])),
        ("aabbcc", ([("a", 2), ("b", 2)], [("c", 2)])),
        ("aabbaa", ([("a", 2), ("b", 2)], [("a (test)", 2)])),
    ],
)
def test_the_test_rows_of_a_csv_are_only_scored(sites, expected, tmp_path):
    touch(tmp_path, *(f"{n}.png" for n in range(6)))
    splits = ["train", "train", "valid", "valid", "test", "test"]
    rows = [f"{n}.png,{PETS[n % 2]},{splits[n]},{sites and sites[n]}" for n in range(6)]
    header = f"path,label,Split,{'domain' if sites else 'note'}"
    (tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    assert sources_and_tests(tmp_path / "a.csv", columns={}) == expected


@pytest.mark.parametrize("columns", [None, {}])
@pytest.mark.parametrize(
    ("patterns", "file"),
    [
        (["train/{c}{n}.png", "test/{n}.png"], "train.csv"),
        (["train_images/{c}{n}.png", "test_images/{n}.png"], "trainLabels.csv"),
        (["train/{c}{n}.png", "valid/{n}.png", "test/{n}.png"], "train/_classes.csv"),
        (["train/images/{c}{n}.png", "test/images/{n}.png"], "labels.csv"),
        (["images_part_{n}/{c}{n}.png"], "metadata.csv"),
        (["images/{c}{n}.png"], "labels.tsv"),
    ],
)
def test_flat_folders_are_refused_with_advice_that_works(patterns, file, columns, tmp_path):
    touch(lay_out(tmp_path, *patterns), "sample_submission.csv")
    (tmp_path / file).write_text("path,label\n" + "".join(f"{p[:-4]},{c}\n" for p, c in CLEAN))
    with pytest.raises(InputError, match="are not classes") as refusal:
        list_data(tmp_path, columns)
    table, _, images = shlex.split(str(refusal.value).split("as DATA: ")[1])
    assert table == str(tmp_path / file) and labelled(Path(table), images=images) == CLEAN


@pytest.mark.parametrize("columns", [None, {}])
@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["{c}/images/{n}.png", "{c}/masks/{n}.png"], "beside folders of masks"),
        (["Images/{c}/{n}.png", "Ground-truths/{c}/{n}.png"], "beside folders of masks"),
        (["a/{c}/img/{n}.png", "a/{c}/lung masks/{n}.png"], "masks|too high"),
        (["imgs/{n}.png", "annotations/{n}.png"], "beside folders of masks"),
        (["a/{c}/{n}.png", "a/{c}/{n}_mask.png"], "looks like the mask"),
        (["{c}/train/{n}.png", "{c}/test/{n}.png"], "are not classes"),
        (["train/{c}/{n}.png", "test/{n}.png"], "can't be scored"),
    ],
)
def test_masks_and_splits_never_become_classes(patterns, message, columns, tmp_path):
    with pytest.raises(InputError, match=message):
        list_data(lay_out(tmp_path, *patterns), columns)


@pytest.mark.parametrize(
    "classes", [("mask", "no_mask"), ("train", "car"), ("train", "test_tube", "a", "b", "c")]
)
def test_classes_may_have_such_words_in_their_names(classes, tmp_path):
    touch(tmp_path, "labels.csv", *(f"{name}/0.png" for name in classes))
    assert list_data(tmp_path, {})[1] == sorted(classes)


@pytest.mark.parametrize("inner", ["images", "JPEGImages", "{c}"])
def test_a_class_may_keep_its_images_in_one_subfolder(inner, tmp_path):
    lay_out(tmp_path, "{c}/" + inner + "/{c}{n}.png", "{c}/boxes.txt")
    assert labelled(tmp_path) == labelled(tmp_path, trains=False) == CLEAN


def test_empty_class_folders_are_names_only_where_that_is_asked_for(tmp_path):
    touch(tmp_path, "cat/.DS_Store", "dog/.gitkeep", "readme.txt")
    assert list_data(tmp_path, {}, empty_classes=True) == ([], ["cat", "dog"])
    [domain], classes = list_data(touch(tmp_path, "dog/0.png"), {}, empty_classes=True)
    assert classes == ["cat", "dog"] and domain.labels.tolist() == [1]
    with pytest.raises(InputError, match="cat holds no images"):
        list_data(tmp_path, {})
    with pytest.raises(InputError, match="docs holds no images"):
        list_data(touch(tmp_path, "docs/a.txt"), {}, empty_classes=True)


@pytest.mark.parametrize(
    "path",
    [
        "{c}{n}",
        "{c}{n}.png",
        "my {c}s/{c}{n}",
        "C:\\Users\\ann\\my {c}s\\{c}{n}.png",
        "/data/local-files/?d=all/my%20{c}s/{c}{n}.png",
    ],
)
def test_a_csvs_paths_may_lack_their_folder_or_suffix(path, tmp_path):
    images = lay_out(tmp_path / "images", "my {c}s/{c}{n}.png")
    rows = [f"{path.format(c=c, n=n)},{c}\n" for c in PETS for n in range(2)]
    (tmp_path / "a.csv").write_text("path,label\n" + "".join(rows))
    assert labelled(tmp_path / "a.csv", images=images) == CLEAN
    with pytest.raises(InputError, match="--images FOLDER"):
        labelled(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("/data/upload/3/0a1b2c3d-bird.png,cat,x", None),
        ("twice,cat,x", r"line 4: twice fits both .*twice.jpg and .*twice.png"),
        ("cats/deep.png,cat,x", r"don't exist: .*deep.png \(line 4\)"),
        ('bird,"{""choices"":[""a"",""b""]}",x', "line 4 has the label"),
        ("bird,['cat'],x", "line 4 has the label"),
        ("bird,cat|dog,x", "line 4 has the label"),
        ("bird,NaN,x", "line 4 has no label"),
        ("bird,cat,p1", "groups 'P1' and 'p1' look alike"),
        ("bird,cat,7.0", "groups '7' and '7.0' look alike"),
    ],
)
def test_a_row_that_is_unclear_is_refused(row, message, tmp_path):
    touch(tmp_path, "0.png", "1.png", "bird.png", "twice.png", "twice.jpg", "dogs/deep.png")
    (tmp_path / "a.csv").write_text(f"path,label,group\n0,cat,P1\n1,dog,7\n{row}")
    if message is None:
        assert ("bird.png", "cat") in labelled(tmp_path / "a.csv", images=tmp_path)
        return
    with pytest.raises(InputError, match=message):
        labelled(tmp_path / "a.csv", images=tmp_path)


def test_the_advice_for_one_hot_columns_works(tmp_path):
    file = lay_out(tmp_path, "{c}{n}.png") / "a.csv"
    rows = [f"{p[:-4]},{float(c == 'cat')},{float(c == 'dog')}\n" for p, c in CLEAN]
    file.write_text("image,Cat,Dog\n" + "".join(rows))
    with pytest.raises(InputError, match="one-hot") as refusal:
        labelled(file)
    columns = named_columns(*shlex.split(str(refusal.value).split("--columns ")[1]))
    assert labelled(file, columns) == [(path, c.title()) for path, c in CLEAN]
    file.write_text(file.read_text().replace("0.0", "1.0", 1))
    with pytest.raises(InputError, match="line 2 should have a 1 in one class column"):
        labelled(file, columns)


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_the_advice_for_a_list_without_a_header_works(delimiter, tmp_path):
    file = lay_out(tmp_path, "Real World/{c}{n}.png") / "list.txt"
    file.write_text("".join(f"Real World/{path}{delimiter}{c}\n" for path, c in CLEAN))
    with pytest.raises(InputError, match="add a first line") as refusal:
        labelled(file)
    header = json.loads('"{}"'.format(re.search("such as '(.*)'", str(refusal.value))[1]))
    file.write_text(f"{header}\n{file.read_text()}")
    assert labelled(file) == CLEAN


@pytest.mark.parametrize("name", ["", "a.csv"])
def test_listing_makes_no_system_call_for_an_image(name, tmp_path, monkeypatch):
    rows = [f"{c}/{n}.png,{c}\n" for c in PETS for n in range(50)]
    touch(tmp_path, *(row.partition(",")[0] for row in rows))
    (tmp_path / "a.csv").write_text("path,label\n" + "".join(rows))
    asked = []
    for call in ("stat", "lstat"):
        real = getattr(os, call)
        monkeypatch.setattr(os, call, lambda p, f=real, **k: asked.append(str(p)) or f(p, **k))
    assert sources_and_tests(tmp_path / name, columns={})[0][0][1] == 100
    assert asked and not [path for path in asked if path.endswith(".png")]


def test_every_command_finds_a_csvs_images_in_another_folder(csvpt, data, clip, tmp_path):
    paths = [path.relative_to(data).with_suffix("") for path in sorted(data.glob("*/*/*"))]
    rows = [f"{path.as_posix()},{path.parts[1]},{path.parts[0]}\n" for path in paths]
    (file := tmp_path / "a.csv").write_text("path,label,domain\n" + "".join(rows))
    given = "--algorithm", "ZeroShot", "--set", f"backbone={clip}", "--set", "batch_size=4"
    given += "--test-domain", "art"
    csvpt("fit", data, "--out", tmp_path / "folder", *given)
    csvpt("fit", file, "--images", data, "--out", tmp_path / "csv", *given)
    csvpt("federate", file, "--images", data, "--out", tmp_path / "fed", "--rounds", 1, *given)
    [one], [two] = (read_records(tmp_path / run) for run in ("folder", "csv"))
    assert one["args"]["images_digest"] == two["args"]["images_digest"]
    scores = csvpt("evaluate", tmp_path / "csv", file, "--images", data, "--json").out
    assert scores == csvpt("evaluate", tmp_path / "csv", data, "--json").out


def test_evaluate_scores_only_the_test_split(csvpt, small, tmp_path):
    data = draw_dataset(tmp_path / "data", domains=["train", "val", "test"])
    fit_any(data, tmp_path / "run", algorithm="LogisticProbe", **small)
    lines = csvpt("evaluate", tmp_path / "run", data, "--json").out.splitlines()
    assert [(s["domain"], s["images"]) for s in map(json.loads, lines)] == [
        ("test", 30),
        ("all", 30),
    ]
