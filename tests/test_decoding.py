"""Every kind of image file is seen as a person sees it, in training and in prediction."""

import json
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from support import python, read_records
from torchvision.datasets.folder import default_loader

from domainbed_csvpt import fit
from domainbed_csvpt.config import Settings
from domainbed_csvpt.data import pixels as files
from domainbed_csvpt.data.decoding import open_image
from domainbed_csvpt.data.feeds import BatchRequest, ImageFeed
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.data.reading import readable
from domainbed_csvpt.errors import InputError

# What every file below shows: greys that no turn or mirror leaves alike, and a white corner.
SEEN = np.kron([[0, 60, 120], [180, 30, 255]], np.ones((16, 16))).astype(np.uint8)
WHITE = SEEN == 255
# How a camera stores that picture under each EXIF orientation.
STORED = {2: SEEN[:, ::-1], 3: SEEN[::-1, ::-1], 4: SEEN[::-1], 5: SEEN.T}
STORED |= {6: np.rot90(SEEN), 7: SEEN[::-1, ::-1].T, 8: np.rot90(SEEN, -1)}


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return Image.fromarray(STORED[orientation]), {"exif": exif, "quality": 100}


def palette():
    image = Image.fromarray(np.where(WHITE, 7, SEEN).astype(np.uint8)).convert("P")
    return image, {"transparency": 7}


def with_alpha(mode):
    hidden, alpha = (Image.fromarray(np.where(WHITE, 0, v).astype(np.uint8)) for v in (SEEN, 255))
    return Image.merge(mode, [hidden] * (len(mode) - 1) + [alpha]), {"lossless": True}


KINDS = {
    "grey.png": (Image.fromarray(SEEN), {}),
    "palette.png": palette(),
    "palette.gif": palette(),
    "cmyk.jpg": (Image.fromarray(SEEN).convert("CMYK"), {"quality": 100}),
    "deep.png": (Image.fromarray(SEEN.astype(np.uint16) * 257), {}),
    "deep.pgm": (Image.fromarray(SEEN.astype(np.uint16) * 257), {}),
    "deep.tif": (Image.fromarray((SEEN.astype(np.uint16) * 257).astype(">u2")), {}),
    "float.tif": (Image.fromarray(SEEN.astype(np.float32) / 255), {}),
    "rgba.png": with_alpha("RGBA"),
    "rgba.webp": with_alpha("RGBA"),
    "la.png": with_alpha("LA"),
    "turned.png": turned(6),
    "turned.tif": (turned(8)[0], {"exif": turned(8)[1]["exif"]}),
    **{f"turned-{orientation}.jpg": turned(orientation) for orientation in STORED},
}


def save(folder, name):
    KINDS[name][0].save(folder / name, **KINDS[name][1])
    return str(folder / name)


@pytest.mark.parametrize("name", KINDS)
def test_a_file_is_seen_as_a_viewer_shows_it(name, tmp_path):
    pixels = np.asarray(open_image(save(tmp_path, name)), int)
    np.testing.assert_allclose(pixels, np.dstack([SEEN] * 3), atol=1)


@pytest.mark.parametrize("name", ["deep.png", "rgba.png", "turned-6.jpg"])
def test_a_benchmarks_file_is_read_by_domainbeds_loader(name, tmp_path):
    path = save(tmp_path, name)
    assert open_image(path, as_domainbed=True).tobytes() == default_loader(path).tobytes()
    assert open_image(path).tobytes() != default_loader(path).tobytes()


def test_training_and_prediction_see_the_same(csvpt, own_data, small, tmp_path):
    (own_data / "art/odd").mkdir()
    for name in KINDS:
        save(own_data / "art/odd", name)
    domains, classes = read_domains(own_data)
    odd = np.flatnonzero(domains[0].labels == classes.index("odd"))
    [(x, _)] = ImageFeed(domains, 32, torch.device("cpu")).batches(
        [BatchRequest([(0, odd)], False, ())]
    )
    assert len(x) == len(KINDS) and (x - x[0]).abs().max() < 0.02
    expected = fit(own_data, tmp_path / "run", steps=8, lr=0.05, **small)(x).softmax(1)
    for more, same in (([], True), (["--as-domainbed"], False)):
        out = csvpt("predict", tmp_path / "run", own_data / "art/odd", "--json", *more).out
        found = [[*json.loads(line)["probabilities"].values()] for line in out.splitlines()]
        assert torch.allclose(torch.tensor(found), expected, atol=1e-5) == same


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(b"\0"))


@pytest.mark.parametrize(("side", "refused"), [(20_000, False), (23_000, True), (90_000, True)])
def test_the_pixel_limit_is_above_any_cameras_and_needs_only_the_header(
    side, refused, tmp_path, monkeypatch
):
    (tmp_path / "a.png").write_bytes(png_header(side, side))
    monkeypatch.setattr("domainbed_csvpt.data.decoding._as_seen", lambda *_: 1 / 0)
    with pytest.raises(InputError, match="500 million pixels" if refused else "division"):
        open_image(str(tmp_path / "a.png"))


@pytest.mark.parametrize("cache", ["cache", "off"])
def test_unreadable_images_are_all_named_before_training_or_skipped_by_choice(
    cache, own_data, data, small, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CSVPT_CACHE", cache)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as importing DomainBed does
    Image.open(own_data / "art/red/0.png").resize((400, 400)).save(tmp_path / "whole.jpg")
    bad = {"art/red/cut.jpg": (tmp_path / "whole.jpg").read_bytes()[:-900], "photo/red/a.png": b""}
    bad |= {"photo/red/b.HEIC": b"ftypheic", "sketch/red/huge.png": png_header(50_000, 50_000)}
    for name, content in bad.items():
        (own_data / name).write_bytes(content)
    (own_data / "sketch/red/link.png").symlink_to("gone")
    for _ in ("checked", "remembered"):
        with pytest.raises(InputError, match=".*".join([*bad, "link.png", "skip_unreadable"])):
            fit(own_data, "run", steps=2, **small)
    assert not (tmp_path / "run").exists()
    fit(own_data, "run", steps=2, skip_unreadable=True, **small)
    assert capsys.readouterr().err.count("skipped: ") == 5
    fit(data, "clean", steps=2, **small)
    losses = [[r["loss"] for r in read_records(tmp_path / run)] for run in ("run", "clean")]
    assert losses[0] == losses[1]


def test_sound_images_are_checked_again_only_when_a_file_changes(own_data, monkeypatch, encoded):
    opened = []
    monkeypatch.setattr(
        files, "open_image", lambda path, *_: opened.append(path) or Image.new("RGB", (1, 1))
    )
    for expected in (120, 120, 121):
        if expected == 121:
            (own_data / "art/red/0.png").write_bytes(b"other")
        readable(*read_domains(own_data), Settings())
        assert len(opened) == expected


def test_pillows_settings_stay_as_the_host_has_them(tmp_path):
    Image.new("L", (400, 400)).save(tmp_path / "a.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-200])
    code = """
import sys, warnings
from PIL import Image, ImageFile, PngImagePlugin
Image.MAX_IMAGE_PIXELS = 100
def state():
    bombs = [f for f in warnings.filters if f[2] is Image.DecompressionBombWarning]
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    return limits, bombs, ImageFile.LOAD_TRUNCATED_IMAGES, "HEIF" in Image.OPEN
before = state()
from domainbed_csvpt.data.decoding import open_image
assert open_image(sys.argv[1], as_domainbed=True).size == (400, 400)
assert state() == before
"""
    python("-c", code, tmp_path / "cut.jpg")


def test_given_bytes_are_decoded_in_place_of_the_file(tmp_path):
    save(tmp_path, "turned-6.jpg")
    image = open_image("gone.jpg", content=(tmp_path / "turned-6.jpg").read_bytes())
    np.testing.assert_allclose(np.asarray(image, int), np.dstack([SEEN] * 3), atol=1)
