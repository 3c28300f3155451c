"""Images of more than 8 bits, and of other bands than red, green and blue."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image
from test_decoding import SEEN
from test_faults import write_deep_png

from domainbed_csvpt import auto, fit, load
from domainbed_csvpt.data.decoding import open_image
from domainbed_csvpt.errors import InputError

RGB = np.dstack([SEEN, SEEN[::-1], SEEN[:, ::-1]])
GREY, DEEP = np.dstack([SEEN] * 3), RGB.astype(np.uint16) * 257
INFRARED = np.random.default_rng(0).integers(0, 200, SEEN.shape).astype(np.uint8)
NO_DATA = np.where(SEEN == 0, np.nan, SEEN / 255).astype(np.float32)
AS_RGB, ALPHA = {"photometric": "rgb"}, {"photometric": "rgb", "extrasamples": ["unassalpha"]}
TIFFS = {
    "band by band": (DEEP.transpose(2, 0, 1), AS_RGB | {"planarconfig": "separate"}, RGB),
    "big-endian and LZW": (DEEP, AS_RGB | {"byteorder": ">", "compression": "lzw"}, RGB),
    "min is white": (65535 - DEEP[..., 0], {"photometric": "miniswhite"}, GREY),
    "turned": (np.rot90(DEEP), AS_RGB | {"extratags": [(274, "H", 1, 6)]}, RGB),
    "ImageJ's channels": (DEEP.transpose(2, 0, 1), {"imagej": True}, RGB),
    "float RGB": (RGB.astype(np.float32) / 255, AS_RGB, RGB),
    "NaN": (NO_DATA, {}, GREY),
    "no-data value": (np.nan_to_num(NO_DATA, nan=9), {"extratags": [(42113, "s", 0, "9")]}, GREY),
    "infrared as alpha": (np.dstack([RGB, INFRARED]), ALPHA, RGB),
    "deep infrared": (np.dstack([DEEP, INFRARED * np.uint16(257)]), ALPHA, RGB),
    "true alpha": (
        np.dstack([RGB, 255 * (SEEN > 0).astype(np.uint8)]), ALPHA, np.where(GREY > 0, RGB, 255)
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TIFFS)
def test_a_tiff_file_is_seen_as_it_was_meant(name, tmp_path):
    values, options, expected = TIFFS[name]
    tifffile.imwrite(path := tmp_path / "a.tif", values, **options)
    np.testing.assert_array_equal(open_image(str(path)), expected)


def test_a_pillow_image_of_a_deep_file_is_read_as_the_file(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", *TIFFS["band by band"][:1], **TIFFS["band by band"][1])
    write_deep_png(tmp_path / "a.png", RGB.astype(np.uint16) * 16)
    np.testing.assert_array_equal(open_image(Image.open(tmp_path / "a.tif")), RGB)
    np.testing.assert_array_equal(open_image(Image.open(tmp_path / "a.png"), False, (0, 4080)), RGB)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("scan.dcm", "DICOM"),
        ("IM0001", "DICOM"),
        ("1.2.840.7", "DICOM"),
        ("a.tif", "more than four bands"),
        ("b.tif", "more than four bands"),
        ("lone.NEF", "format"),
    ],
)
def test_what_cannot_be_read_is_refused_and_not_dropped(
    name, message, csvpt, own_data, small, tmp_path
):
    (path := own_data / "art/red" / name).write_bytes(bytes(128) + b"DICM" * (message == "DICOM"))
    if name.endswith(".tif"):
        layout = {"planarconfig": "contig"} if name == "a.tif" else {}
        tifffile.imwrite(path, np.dstack([DEEP, DEEP]), photometric="minisblack", **layout)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        fit(own_data, tmp_path / "run", steps=1, **small)


def deep_copy(data, folder, convert):
    """The dataset's red channel, as deep files."""
    for path in data.rglob("*.png"):
        (target := folder / path.relative_to(data).with_suffix(".tif")).parent.mkdir(
            parents=True, exist_ok=True
        )
        tifffile.imwrite(target, convert(np.asarray(Image.open(path))[..., 0].astype(float)))
    return folder


def thermal(values):
    values[0, 0] = 2e4 if values.sum() % 7 == 0 else values[0, 0]  # a hot pixel
    return (29300 + values).astype(np.uint16)


BANDS = {
    "thermal": thermal,
    "CT": lambda values: (2 * values - 1000).astype(np.int16),
    "degrees": lambda values: (20 + values / 50).astype(np.float32),
}


@pytest.mark.parametrize("train", [fit, auto])
@pytest.mark.parametrize("kind", BANDS)
def test_a_run_finds_and_stores_a_narrow_band(
    kind, train, csvpt, data, clip, tmp_path, monkeypatch
):
    monkeypatch.setattr("domainbed_csvpt.automl.search._GOOD_ENOUGH", 0)
    deep, run = deep_copy(data, tmp_path / "deep", BANDS[kind]), tmp_path / "run"
    given = {"backbone": clip, "test_domain": "sketch"}
    given |= {"algorithm": "LogisticProbe"} if train is fit else {}
    model = train(deep, run, **given)
    ends = json.loads((run / "model.json").read_text())["hparams"]["value_range"]
    path = deep / "sketch/red/0.tif"
    assert len(np.unique(open_image(str(path), False, ends))) > 60
    [one], [other] = model.classify(path), load(run).classify(tifffile.imread(path))
    assert one["probabilities"] == other["probabilities"]
    assert json.loads(csvpt("evaluate", run, deep / "sketch", "--json").out)["accuracy"] > 0.45
    assert train(deep, run, **given).classify(path) == [one]

    tifffile.imwrite(path, tifffile.imread(path) + 9000)
    assert "black to white is" in csvpt("predict", run, path, status=2).err


def test_the_test_domain_has_no_say_in_the_range(data, clip, tmp_path):
    deep, found = deep_copy(data, tmp_path / "deep", thermal), []
    for run in ("a", "b"):
        fit(deep, tmp_path / run, backbone=clip, algorithm="LogisticProbe", test_domain="art")
        found.append(
            json.loads((tmp_path / run / "model.json").read_text())["hparams"]["value_range"]
        )
        for path in deep.glob("art/*/*"):
            tifffile.imwrite(path, tifffile.imread(path) + 100)
    assert found[0] == found[1]


def test_a_model_of_8_bit_images_needs_the_range_and_adapt_stores_it(csvpt, data, clip, tmp_path):
    fit(data, run := tmp_path / "run", backbone=clip, algorithm="LogisticProbe")
    site = deep_copy(data / "art", tmp_path / "site", thermal)
    assert "values run from 293" in csvpt("predict", run, site / "red/0.tif", status=2).err
    shutil.copy(site / "red/0.tif", mixed := shutil.copytree(data / "art", tmp_path / "mixed"))
    assert "0.tif (its values run" in csvpt("predict", run, mixed, status=2).err
    twelve = deep_copy(data / "art", tmp_path / "twelve", lambda v: (16 * v).astype(np.uint16))
    for images, key, value in ((site, "value_range", "29300,29555"), (twelve, "bit_depth", 12)):
        words = "adapt", run, "--out", tmp_path / key, "--unlabelled", images
        assert key in csvpt(*words, status=2).err
        csvpt(*words, "--set", f"{key}={value}")
        told = csvpt("predict", tmp_path / key, images, f"--{key.replace('_', '-')}", value).out
        assert csvpt("predict", tmp_path / key, images).out == told
