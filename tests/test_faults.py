"""Input that would give a wrong result that looks right, damaged folders, and limits."""

import csv
import io
import json
import os
import re
import shutil
import struct
import zipfile
import zlib
from unicodedata import normalize

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms, PngImagePlugin
from records import write_row
from support import DOMAINS, draw_dataset, make_job, needs_domainbed, outcomes, read_records
from test_decoding import SEEN, STORED

from domainbed_csvpt import load
from domainbed_csvpt.cli.commands import app
from domainbed_csvpt.data.benchmarks import BENCHMARKS
from domainbed_csvpt.data.decoding import open_image
from domainbed_csvpt.data.reading import list_data
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.runs.folder import RunFolder
from domainbed_csvpt.sweep.execution import run_job
from domainbed_csvpt.training import confusion


@pytest.fixture
def fit_command(csvpt, data, clip, tmp_path):
    def run(*more, data=data, out=tmp_path / "run", status=0):
        given = "--set", f"backbone={clip}", "--set", "batch_size=4", "--set", "precision=fp32"
        return csvpt(
            "fit",
            data,
            "--out",
            out,
            "--steps",
            5,
            "--checkpoint-freq",
            2,
            *given,
            *more,
            status=status,
        )

    return run


def test_fit_leaves_out_every_test_domain(fit_command, tmp_path):
    shown = fit_command("--test-domain", "photo", "--test-domain", "cartoon").out
    assert read_records(tmp_path / "run")[0]["args"]["test_envs"] == [1, 2]
    assert shown.count("test domain") == 2


def test_no_option_of_any_command_drops_a_repeated_value(csvpt):
    import typer

    options = [
        (name, option.opts[0])
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
        if option.opts[0].startswith("--") and not (option.multiple or option.is_flag)
    ]
    assert len(options) > 20
    for name, option in options:
        assert f"{option} takes one value" in csvpt(name, option, "8", f"{option}=9", status=2).err


@pytest.mark.parametrize(
    ("name", "folders", "advice"),
    [
        ("VLCS", "CALTECH LABELME PASCAL SUN", "rename SUN to SUN09, rename PASCAL to VOC2007"),
        ("PACS", "art_painting cartoon sketch", "add photo"),
        ("PACS", "Photo art_painting cartoon sketch", "rename Photo to photo"),
        ("TerraIncognita", "L038 L043 L046 L100", "rename L100 to location_100"),
        ("OfficeHome", "art clipart product real_world", None),
        ("TerraIncognita", "L100 L38 L43 L46", None),
    ],
)
def test_a_benchmarks_folders_must_be_its_domains_in_its_order(name, folders, advice):
    if advice is None:
        BENCHMARKS[name].check_domains(folders.split())
        return
    with pytest.raises(InputError, match=advice):
        BENCHMARKS[name].check_domains(folders.split())


@needs_domainbed
@pytest.mark.parametrize("algorithm", ["VPT", "ERM"])
def test_no_job_runs_on_mislabelled_domains(algorithm, small, tmp_path):
    data = draw_dataset(tmp_path / "VLCS", 2, domains=["CALTECH", "LABELME", "PASCAL", "SUN"])
    job, _ = make_job(
        tmp_path / "job", data, algorithm, small if algorithm == "VPT" else {}, dataset="VLCS"
    )
    assert "rename PASCAL to VOC2007" in run_job(str(job), False).cause


def write_deep_png(path, values):
    """16-bit RGB, which Pillow does not write."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + b"".join(map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND")))
    )


@pytest.mark.parametrize(("bits", "colour"), [(10, False), (12, True)])
def test_shallow_data_in_16_bit_files_train_as_8_bit_ones(
    bits, colour, fit_command, csvpt, own_data, tmp_path
):
    deep = shutil.copytree(own_data, tmp_path / "deep")
    for path in own_data.rglob("*.png"):
        (image := Image.open(path).convert("RGB" if colour else "L")).save(path)
        values = (np.asarray(image) * ((2**bits - 1) / 255)).round().astype(np.uint16)
        target = deep / path.relative_to(own_data)
        write_deep_png(target, values) if colour else Image.fromarray(values).save(target)
    assert "white is 0 to 255" in fit_command("--set", "bit_depth=8", data=deep, status=2).err
    fit_command("--set", f"bit_depth={bits}", data=deep, out=tmp_path / "told")
    fit_command(data=deep)
    fit_command(data=own_data, out=tmp_path / "plain")

    def labelled(run, images, *more):
        lines = csvpt("predict", tmp_path / run, images / "art", "--json", *more).out.splitlines()
        return [json.loads(line)["probabilities"] for line in lines]

    assert (
        labelled("run", deep)
        == labelled("told", deep)
        == labelled("plain", own_data)
        == labelled("plain", deep, "--bit-depth", bits)
    )
    assert f"--bit-depth {bits}" in csvpt("predict", tmp_path / "plain", deep, status=2).err


def zero(path, length=4096):
    """In the middle of its largest tensor, where no parser would notice."""
    start = path.stat().st_size // 2
    if zipfile.is_zipfile(path):
        tensors = [
            entry for entry in zipfile.ZipFile(path).infolist() if "/data/" in entry.filename
        ]
        start = max(tensors, key=lambda entry: entry.file_size).header_offset + 300
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(length))


def follow_the_remedy(message, folder):
    for name in re.search(r"delete (.*) from that folder", message)[1].split(", "):
        (folder / name).unlink()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda run: zero(run / "model.safetensors", 64),
        lambda run: (run / "model.safetensors").unlink(),
        lambda run: (run / "model.json").unlink(),
        lambda run: (run / "model.json").write_text("[]"),
        lambda run: (run / "results.jsonl").unlink(),
        lambda run: (run / "results.jsonl").write_text(""),
        lambda run: (run / "results.jsonl").write_text("[1]"),
        lambda run: (run / "results.jsonl").write_text(json.dumps(read_records(run)[0])),
    ],
)
def test_a_damaged_finished_folder_gets_a_remedy_that_works(spoil, fit_command, tmp_path):
    fit_command()
    before = outcomes(tmp_path / "run")
    spoil(tmp_path / "run")
    [line] = fit_command(status=2).err.splitlines()
    follow_the_remedy(line, tmp_path / "run")
    fit_command()
    assert outcomes(tmp_path / "run") == before


def test_zeros_inside_a_checkpoint_are_noticed(fit_command, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "mark_done", lambda run: None)
        fit_command()
    zero(tmp_path / "run/checkpoint.pt", 1024)
    assert torch.load(tmp_path / "run/checkpoint.pt")  # torch notices nothing
    [line] = fit_command(status=2).err.splitlines()
    assert "checkpoint.pt is damaged" in line
    follow_the_remedy(line, tmp_path / "run")
    fit_command()


@needs_domainbed
def test_resume_does_not_call_a_job_without_its_model_done(
    csvpt, data, small, in_process, tmp_path
):
    job, _ = make_job(tmp_path / "job", data, "VPT", small)
    csvpt("resume", tmp_path)
    (job / "model.safetensors").unlink()
    follow_the_remedy(csvpt("resume", tmp_path, status=1).err, job)
    csvpt("resume", tmp_path)
    assert load(job).classes


def odd_files(folder):
    plain, text = Image.fromarray(SEEN).convert("RGB"), PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 5_000_000, zip=True)
    plain.save(folder / "metadata.png", pnginfo=text)
    plain.save(folder / "empty-exif.png", exif=bytes(8))
    screen = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for name, profile in (("misfit", screen), ("garbage", b"no profile")):
        plain.convert("CMYK").save(folder / f"{name}.jpg", icc_profile=profile, quality=100)
    # The orientation is 6, and the resolution is text where a fraction should be.
    entries = struct.pack("<HHHIIHHI4sI", 2, 0x112, 3, 1, 6, 0x11A, 2, 3, b"72", 0)
    Image.fromarray(STORED[6]).save(
        folder / "mistyped.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + entries, quality=100
    )
    exif = Image.Exif()
    exif[0x112] = 6
    heif = pillow_heif.from_pillow(Image.fromarray(STORED[6]).convert("RGB"))
    heif.save(folder / "phone.heic", quality=-1, exif=exif.tobytes())
    return sorted(folder.iterdir())


def test_pixels_that_can_be_decoded_are_used_whatever_their_metadata(tmp_path):
    for path in odd_files(tmp_path):
        found = np.asarray(open_image(str(path)), int)
        np.testing.assert_allclose(found, np.dstack([SEEN] * 3), atol=2, err_msg=path.name)


def test_names_in_two_unicode_forms_are_one_name(fit_command, own_data, tmp_path):
    composed, decomposed = (normalize(form, "café") for form in ("NFC", "NFD"))
    for i, domain in enumerate(DOMAINS):
        (own_data / domain / "red").rename(own_data / domain / (decomposed if i % 2 else composed))
    (own_data / "art" / decomposed).mkdir()
    (own_data / "art" / composed / "0.png").rename(own_data / "art" / decomposed / "0.png")
    (own_data / "sketch").rename(own_data / decomposed)
    fit_command("--test-domain", composed, data=own_data)
    assert load(tmp_path / "run").classes == ["blue", composed, "green"]
    rows = [
        f"{p.relative_to(own_data)},{p.parent.name},{p.parts[-3]}" for p in own_data.rglob("*.png")
    ]
    (own_data / "list.csv").write_text(normalize("NFC", "\n".join(["path,label,domain", *rows])))
    for source in (own_data, own_data / "list.csv"):
        assert [np.bincount(d.labels).tolist() for d in list_data(source)[0]] == [[10] * 3] * 4


@pytest.mark.parametrize("given", ["n_prompts=10000000", "image_size=140000", "lora_rank=10000000"])
def test_a_setting_past_its_limit_is_refused(given, fit_command):
    assert "less than or equal to" in fit_command("--set", given, status=2).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_trials = 10000\nn_hparams = 10000", "limit is 100,000"),
        ("[grid]\n" + "".join(f"k{i} = [1, 2]\n" for i in range(40)), "limit is 100,000"),
        ("steps = 10_000_000_000", "less than or equal to"),
        ("x = " + "[" * 2000 + "]" * 2000, "more than 20 deep"),
        ("a." * 2000 + "a = 1", "more than 20 deep"),
    ],
    ids=range(5),
)
def test_a_sweep_file_past_a_limit_is_refused(text, message, csvpt, tmp_path):
    (tmp_path / "s.toml").write_text(f'datasets = ["PACS"]\nalgorithms = ["VPT"]\n{text}')
    assert message in csvpt("sweep", tmp_path / "s.toml", "--out", tmp_path / "out", status=2).err


def test_folders_that_nest_too_deep_are_refused(fit_command, csvpt, own_data, tmp_path):
    fit_command(out=tmp_path / "good")
    folder = own_data / "art/red"
    for _ in range(1100):
        (folder := folder / "a").mkdir()
    try:
        results = [fit_command(data=own_data, status=2), csvpt("report", own_data, status=2)]
        results.append(csvpt("predict", tmp_path / "good", own_data, status=2))
        assert all("more than 64 deep" in result.err for result in results)
    finally:
        os.removedirs(folder)


def test_five_thousand_classes_are_counted_in_little_memory(tmp_path):
    counts = confusion.Counts({(i, (i + i % 2) % 5000): 2 for i in range(5000)})
    (tmp_path / "confusion.json").write_text(json.dumps({"a": confusion._as_json(counts, 5000)}))
    assert confusion.read_confusion(tmp_path) == {"a": counts}
    assert (tmp_path / "confusion.json").stat().st_size < 10**5


def test_links_and_pipes_hang_nothing(fit_command, csvpt, own_data, clip, tmp_path, monkeypatch):
    write_row(tmp_path / "sweep", "VPT", 0.5)
    (tmp_path / "sweep/latest").symlink_to(".")
    assert "Left out" not in csvpt("report", tmp_path / "sweep").out
    os.mkfifo(own_data / "art/red/x.jpg")
    (own_data / "art/red/y.jpg").symlink_to("y.jpg")
    assert re.search(
        r"x\.jpg \(it is not a regular file.*y\.jpg", fit_command(data=own_data, status=2).err
    )
    fit_command("--set", "skip_unreadable=true", data=own_data)
    assert "regular file" in csvpt("predict", tmp_path / "run", own_data, status=2).err
    (loop := own_data / "art/loop").symlink_to("loop")
    for places in ({"data": own_data}, {"data": loop}, {"out": loop}):
        assert "loop is a link that leads back to itself" in fit_command(**places, status=2).err


@pytest.mark.parametrize("algorithm", ["CSVPT", "LogisticProbe"])
def test_a_cache_that_cant_be_written_names_its_variable(
    algorithm, fit_command, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CSVPT_CACHE", str(tmp_path / "file/cache"))
    assert "set CSVPT_CACHE" in fit_command("--algorithm", algorithm, status=2).err


def test_a_carriage_return_in_a_name_stays_in_its_cell(fit_command, csvpt, data, tmp_path):
    fit_command()
    shutil.copy(data / "art/red/0.png", tmp_path / "a\rb.png")
    write_row(tmp_path / "sweep", "VPT", 0.5, names=["a\rb", "c", "d", "e"])
    for arguments, count in (
        (("predict", tmp_path / "run", tmp_path / "a\rb.png", "--csv"), 1),
        (("report", tmp_path / "sweep", "--format", "csv", "--selection", "oracle"), 5),
    ):
        rows = list(csv.reader(io.StringIO(csvpt(*arguments).out, newline="")))
        assert len(rows) == 1 + count and any(
            cell.endswith(("a\rb", "a\rb.png")) for cell in rows[1]
        )
