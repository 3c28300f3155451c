"""`fit` on a user's own images trains on the right ones, and scores no copy of them."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from support import CLASSES, draw_dataset, read_records, splits_of
from test_folders import touch
from test_public_datasets import PETS, labelled, lay_out, sources_and_tests

from domainbed_csvpt import fit, load
from domainbed_csvpt.cli.options import named_columns
from domainbed_csvpt.data import copies
from domainbed_csvpt.data.reading import list_data
from domainbed_csvpt.data.splits import held_out, split_domain
from domainbed_csvpt.errors import InputError

PROBE = {"algorithm": "LogisticProbe", "precision": "fp32", "batch_size": 2}


def scene(random, side=60):
    return Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8)).resize((side, side))


def confusion(run):
    return {k: np.array(v) for k, v in json.loads((run / "confusion.json").read_text()).items()}


@given(st.lists(st.tuples(*map(st.integers, [0] * 3, [4, 2, 40])), min_size=1, max_size=99))
def test_no_group_is_on_both_sides_and_every_class_and_domain_is_trained_on(images):
    labels, domains, groups = np.array(images).T
    held = held_out(labels, domains, groups, 0)
    assert set(groups[held]).isdisjoint(groups[~held])
    assert set(labels[~held]) == set(labels) and set(domains[~held]) == set(domains)


def test_a_fifth_of_each_class_in_each_domain_is_held_out(data):
    for seed in (0, 1):
        *sources, _ = splits_of(data, "sketch", seed)
        assert [np.bincount(split.outer // 10).tolist() for split in sources] == [[2, 2, 2]] * 3
    assert sources[0].outer.tolist() != splits_of(data, "sketch")[0].outer.tolist()


@pytest.mark.parametrize("kind", ["group", "resaved", "turned"])
def test_arbitrary_labels_score_as_chance_on_the_held_out_images(kind, clip, tmp_path):
    """A group's images have one tint and no pattern in common, so only its column ties them."""
    random, rows = np.random.default_rng(0), []
    for number in range(30):
        picture, tint = scene(random), random.uniform(40, 215, 3)
        for shot in range(4):
            noise = (tint + random.normal(0, 12, (40, 40, 3))).clip(0, 255).astype(np.uint8)
            image = {"group": Image.fromarray(noise), "resaved": picture.resize((50 + shot,) * 2)}
            image.get(kind, picture.rotate(90 * shot)).save(tmp_path / f"{number}-{shot}.jpg")
            group = number if kind == "group" else ""
            rows.append(f"{number}-{shot}.jpg,c{number % 2},{'ab'[shot % 2]},{group}")
    (tmp_path / "a.csv").write_text("\n".join(["path,label,domain,group", *rows]))
    domains = list_data(tmp_path / "a.csv")[0]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,domain,group", *rows, "x.png,c0,t,"]))
    scene(random).save(tmp_path / "x.png")
    sides = [
        {
            domain.paths[i].split("/")[-1].split("-")[0]
            for domain, split in pairs
            for i in getattr(split, side)
        }
        for pairs in [[*zip(domains, splits_of(tmp_path / "t.csv", "t"), strict=False)]]
        for side in ("inner", "outer")
    ]
    assert len(sides[1]) == 6 and sides[0].isdisjoint(sides[1])
    fit(tmp_path / "a.csv", tmp_path / "run", backbone=clip, **PROBE)
    assert sum(counts.sum() for counts in confusion(tmp_path / "run").values()) == 24


def test_other_groups_make_another_run(data, clip, tmp_path):
    def run(size):
        paths = enumerate(sorted(data.glob("art/*/*")))
        rows = [f"{path},{path.parent.name},art,{i // size}" for i, path in paths]
        (tmp_path / "a.csv").write_text("\n".join(["path,label,domain,group", *rows]))
        fit(tmp_path / "a.csv", tmp_path / "run", backbone=clip, **PROBE)

    run(1)
    with pytest.raises(InputError, match="the groups or the copies"):
        run(2)


def test_federate_keeps_groups_together_and_flips_nothing(csvpt, data, clip, tmp_path):
    rows = [f"{p},{p.parts[-2]},{p.parts[-3]},{p.stem}" for p in sorted(data.glob("*/*/*"))]
    (tmp_path / "a.csv").write_text("\n".join(["file,label,domain,group", *rows]))
    given = (
        "--algorithm",
        "VPT",
        "--rounds",
        1,
        "--set",
        f"backbone={clip}",
        "--columns",
        "path=file",
    )
    csvpt("federate", tmp_path / "a.csv", "--out", tmp_path / "run", *given)
    [record] = read_records(tmp_path / "run")
    assert "split_digest" in record["args"] and record["hparams"]["augmentations"] == []
    shutil.copytree(data / "art/red", tmp_path / "some/red")
    assert "on all these" in csvpt("evaluate", tmp_path / "run", tmp_path / "some", status=2).err


def test_with_one_image_a_class_all_are_trained_and_the_last_step_is_kept(csvpt, clip, tmp_path):
    random = np.random.default_rng(0)
    for name in "abcdefghij":
        (tmp_path / "data/site" / name).mkdir(parents=True)
        scene(random).save(tmp_path / "data/site" / name / "0.png")
    given = "--set", f"backbone={clip}", "--set", "batch_size=10", "--set", "lr=0.1"
    given += "--algorithm", "LinearProbe", "--steps", 200, "--checkpoint-freq", 50
    out = csvpt("fit", tmp_path / "data", "--out", tmp_path / "run", *given).out
    assert "kept step 199, the last" in out and "0.0%" not in out
    model = load(tmp_path / "run")
    assert [answer["label"] for answer in model.classify(tmp_path / "data")] == [*"abcdefghij"]


def test_every_test_image_is_scored_but_for_copies(csvpt, own_data, clip, tmp_path):
    Image.open(own_data / "art/red/0.png").save(own_data / "sketch/red/again.jpg", quality=90)
    given = "--test-domain", "sketch", "--algorithm", "LogisticProbe", "--set", f"backbone={clip}"
    result = csvpt(
        "fit", own_data, "--out", run := tmp_path / "run", *given, "--set", "precision=fp32"
    )
    assert "1 test images are not scored" in result.err and confusion(run)["sketch"].sum() == 30
    scored = json.loads(csvpt("evaluate", run, own_data / "sketch", "--json").out)
    line = json.loads(csvpt("report", run, "--json").out)
    assert scored["images"] == 30 and line["accuracy"] == scored["accuracy"]
    assert re.search(rf"sketch +{scored['accuracy']:.1%}", result.out)


def test_runs_with_other_seeds_and_test_domains_share_a_row(csvpt, own_data, clip, tmp_path):
    for path in own_data.glob("*/red/[0-2].png"):
        path.unlink()
    for seed, domain in enumerate(["art", "art", "photo"]):
        fit(
            own_data,
            tmp_path / f"runs/{seed}",
            test_domain=domain,
            seed=seed,
            backbone=clip,
            **PROBE,
        )
    lines = [*map(json.loads, csvpt("report", tmp_path / "runs", "--json").out.splitlines())]
    assert len({json.dumps(line["conditions"]) for line in lines}) == 1 and lines[0]["trials"] == 2


def test_a_benchmark_keeps_domainbeds_splits_and_augmentation(data, small, tmp_path, monkeypatch):
    monkeypatch.setattr("domainbed_csvpt.data.benchmarks.Benchmark.is_whole", lambda *_: True)
    fit(data, tmp_path, test_domain="art", steps=1, **small)
    scored = split_domain(30, 0, 0, 0.2, True).inner
    assert confusion(tmp_path)["art"].sum(1).tolist() == np.bincount(scored // 10).tolist()
    assert "flip" in read_records(tmp_path)[0]["hparams"]["augmentations"]


def test_left_is_not_turned_into_right_unless_that_is_asked_for(clip, tmp_path, capsys):
    random = np.random.default_rng(0)
    for domain in "ab":
        for name, left in (("turn_left", 2), ("turn_right", 20)):
            (folder := tmp_path / "data" / domain / name).mkdir(parents=True)
            for number in range(15):
                image = Image.fromarray(random.integers(0, 120, (32, 32, 3), np.uint8))
                ImageDraw.Draw(image).rectangle([left, 8, left + 9, 24], "white")
                image.save(folder / f"{number}.png")
    given = {
        "backbone": clip,
        "algorithm": "LinearProbe",
        "steps": 150,
        "lr": 0.05,
        "batch_size": 8,
    }
    losses = []
    for name, more in (("plain", {}), ("flipped", {"augmentations": ["flip"]})):
        fit(tmp_path / "data", tmp_path / name, **given | more, precision="fp32")
        losses.append(read_records(tmp_path / name)[-1]["loss"])
    assert capsys.readouterr().err.count("nothing is augmented") == 1
    assert losses[0] < 0.4 and losses[1] > 0.65
    fit(tmp_path / "data", tmp_path / "asked", **given | {"steps": 1, "data_augmentation": True})
    assert read_records(tmp_path / "asked")[0]["hparams"]["augmentations"] == ["crop"]


def write_table(folder, headings, cells):
    touch(folder, *(f"{n}.png" for n in range(6)))
    rows = [f"{n}.png,{PETS[n % 2]},{cells[n // 2]}" for n in range(6)]
    (folder / "a.csv").write_text("\n".join([f"path,label,{headings}", *rows]))
    return folder / "a.csv"


@pytest.mark.parametrize(
    ("headings", "cells", "value"),
    [
        ("data_split", ["train", "val", "test"], None),
        ("Stage", ["Training", "Training", "PublicTest"], None),
        ("split", ["0", "1", "2"], "2"),
        ("split", ["A", "A", "B"], "B"),
        ("split", ["train", "val", "query"], "query"),
        ("set", ["1.0", "1.0", "3.0"], "3.0"),
        ("is_training_img", ["1", "1", "0"], "0"),
        ("dataset,phase", ["train,x", "train,x", "val,test"], None),
    ],
)
def test_unclear_test_rows_are_refused_with_advice_that_works(headings, cells, value, tmp_path):
    file = write_table(tmp_path, headings, cells)
    with pytest.raises(InputError, match="may mark its test rows") as refusal:
        sources_and_tests(file, columns={})
    option = shlex.split(str(refusal.value).split("--columns ")[1])[0].rstrip(",")
    columns = named_columns(option.replace("VALUE", value or "?"))
    assert sources_and_tests(file, columns=columns) == ([("train", 4)], [("test", 2)])
    assert sources_and_tests(file, columns={"split": ""}) == ([("(no domain)", 6)], [])
    with pytest.raises(InputError, match="unknown value of the split column '9'"):
        sources_and_tests(file, columns=columns | {"test": "9"})


def test_two_spellings_of_the_test_value_are_refused(tmp_path):
    file = write_table(tmp_path, "split", ["1", "2", "2.0"])
    with pytest.raises(InputError, match="look alike"):
        labelled(file, {"split": "split", "test": "2"})


def test_a_column_of_sources_or_folds_is_no_split(tmp_path):
    file = write_table(tmp_path, "dataset,phase,fold", ["a,train,0", "b,train,1", "b,test,2"])
    assert sources_and_tests(file, columns={}) == ([("train", 4)], [("test", 2)])


def test_fit_and_evaluate_take_the_test_rows_value(csvpt, data, clip, tmp_path):
    rows = [f"{p},{p.parts[-2]},{p.parts[-3]},{int(p.stem) // 4}" for p in data.glob("[ac]*/*/*")]
    (file := tmp_path / "a.csv").write_text("\n".join(["path,y,domain,split", *rows]))
    given = "--out", tmp_path / "run", "--algorithm", "LogisticProbe", "--set", f"backbone={clip}"
    assert (
        "split=split,test=VALUE" in csvpt("fit", file, *given, "--columns", "label=y", status=2).err
    )
    columns = "--columns", "label=y,split=split,test=2"
    csvpt("fit", file, *given, *columns)
    assert confusion(tmp_path / "run")["art (test)"].sum() == 6
    # This model saw none of the rows, and still only the test rows count.
    fit(data, tmp_path / "other", test_domain=["art", "cartoon"], backbone=clip, **PROBE)
    out = csvpt("evaluate", tmp_path / "other", file, *columns, "--json").out
    found = [(line["domain"], line["images"]) for line in map(json.loads, out.splitlines())]
    assert found == [("art (test)", 6), ("cartoon (test)", 6), ("all", 12)]


@pytest.mark.parametrize("columns", [None, {}])
@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["a/{c}/{n}.png", "a/_unlabeled/{n}.png"], "have no label"),
        (["a/{c}/{n}.png", "a/Not Labelled/{n}.png"], "have no label"),
        (["a/{c}/{n}.png", "a/None/{n}.png"], "have no label"),
        (["{c}/split_{n}/0.png"], "are not classes"),
        (["{c}/fold{n}/0.png"], "are not classes"),
        (
            [
                "train/good/{n}.png",
                "test/{c}/{n}.png",
                "test/good/0.png",
                "ground_truth/{c}/{n}_mask.png",
            ],
            "move the masks out",
        ),
    ],
)
def test_folders_that_are_no_classes_are_refused(patterns, message, columns, tmp_path):
    with pytest.raises(InputError, match=message):
        list_data(lay_out(tmp_path, *patterns), columns)


@pytest.mark.parametrize("label", ["NA", "None", "unlabeled"])
def test_a_missing_label_is_no_class(label, tmp_path):
    file = write_table(tmp_path, "note", "xyz")
    file.write_text(file.read_text().replace("dog", label, 1))
    with pytest.raises(InputError, match="no label"):
        labelled(file)


def test_one_trained_class_is_refused(clip, tmp_path):
    data = draw_dataset(tmp_path / "data", domains=["train", "test"])
    for name in CLASSES[1:]:
        shutil.rmtree(data / "train" / name)
    with pytest.raises(InputError, match="all of one class"):
        fit(data, tmp_path / "run", backbone=clip, **PROBE)


def test_the_search_for_copies_compares_each_image_with_a_fixed_number(monkeypatch):
    compared, compare = [], copies._compare
    monkeypatch.setattr(
        copies, "_compare", lambda a, b: compared.append(b.shape[:2]) or compare(a, b)
    )
    random = np.random.default_rng(0)
    sketches = np.stack([np.asarray(scene(random, 16)) for _ in range(3000)])
    again = (
        (sketches[:500] + random.integers(-3, 4, (500, 16, 16, 3))).clip(0, 255).astype(np.uint8)
    )
    clusters = copies.clusters_in(np.concatenate([sketches, again]))
    assert clusters.tolist() == [*range(3000), *range(500)]
    assert sum(rows * others for rows, others in compared) == 3500 * 13


def test_parts_that_differ_only_by_a_small_defect_are_no_copies():
    random = np.random.default_rng(0)
    thumbnails = np.stack([np.asarray(scene(random, 48)) // 2] * 40)
    for number, thumbnail in enumerate(thumbnails):
        thumbnail[6 * (number // 8) :, 6 * (number % 8) :][:2, :2] += 120
    assert len(copies.distinct(copies.sketches_of(thumbnails))) == 40


def test_many_pictures_that_differ_only_faintly_are_copies_unless_their_labels_differ():
    random = np.random.default_rng(0)
    sketches = np.asarray(scene(random, 16)) // 2 + random.integers(0, 3, (60, 16, 16, 3), np.uint8)
    assert copies.clusters_in(sketches, np.zeros(60, int)).max() == 0
    assert copies.clusters_in(sketches, np.arange(60) % 2).max() == 59
