"""`classify --predictions`, and `classify` on lists and regions."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import keras_janus as kj
from keras_janus.cli.app import app
from keras_janus.evaluation.predictions import ArchiveFile, label_archive
from keras_janus.media.image_files import ImageFileReader
from tests.conftest import DATA
from tests.server.support import altered_bundle
from tests.video.films import write
from tests.workflow.support import RELEASED

HALVES = "--region", "left=0,0,0.5,1", "--region", "0.5,0,1,1"


def classify(*arguments):
    """The exit status. An error that `main` would print is raised."""
    try:
        return app(["classify", "--threads", "2", *map(str, arguments)])
    except SystemExit as stop:  # After Ctrl-C.
        return stop.code


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(path, name):
    return [row[name] for row in read(path)]


@pytest.fixture
def archive(photos, tmp_path):
    """Four photos, in two folders that are named after classes."""
    for number, path in enumerate(sorted(photos.iterdir())[:4]):
        (folder := tmp_path / "archive" / f"class_{2 + number // 2}").mkdir(0o777, True, True)
        shutil.copy(path, folder)
    return tmp_path / "archive"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.csv"


@pytest.fixture
def run(tiny_bundle, archive, out):
    return lambda *flags: classify(tiny_bundle, archive, "--predictions", out, *flags)


@pytest.fixture
def after_row(monkeypatch):
    """Has something happen in the middle of a run."""

    def arrange(number, action):
        def add(file, *arguments, add=ArchiveFile.add):
            add(file, *arguments)
            if file.rows == number:
                action()

        monkeypatch.setattr(ArchiveFile, "add", add)

    return arrange


def test_rows_match_keras_and_evaluate(run, tiny_model, tiny_bundle, archive, out, caplog):
    kj.Bundle(tiny_bundle).evaluate(archive, cost=[1], predictions=out.with_name("theirs.csv"))
    theirs, paths = read(out.with_name("theirs.csv")), sorted(archive.glob("*/*"))
    (archive / "class_3" / "empty.jpg").touch()
    (archive / "class_3" / "link.jpg").symlink_to("gone")
    write(archive / "film.mp4", 2)
    assert run() == 1
    *rows, empty, link = read(out)
    assert list(link)[:7] == list(theirs[0])
    for key in theirs[0].keys() - {"probability"}:
        assert [row[key] for row in rows] == [row[key] for row in theirs]
    logits = np.asarray(tiny_model(tiny_model.preprocess(paths)))
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert [int(row["index"]) for row in rows] == shares.argmax(1).tolist()
    np.testing.assert_allclose([float(x["probability"]) for x in rows], shares.max(1), atol=1e-4)
    assert column(out, "true_index") == list("223333")
    assert set(column(out, "model")) == {kj.Client(tiny_bundle).classify(paths[0]).model}
    assert (empty["file"], empty["label"], rows[0]["error"]) == ("class_3/empty.jpg", "", "")
    assert "it is empty" in empty["error"]
    assert "No such file" in link["error"]
    assert "get no row: 1" in caplog.text

    finished = out.read_bytes(), out.stat().st_mtime_ns
    assert run() == 1
    assert (out.read_bytes(), out.stat().st_mtime_ns) == finished


def test_it_goes_on_from_a_cut_anywhere(tiny_bundle, photo, tmp_path, out, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.chdir(tmp_path)
    names = ['=a,"\r\n".png', os.fsdecode("é\n".encode() + b"\xff.png")]
    paths = [shutil.copy(photo, tmp_path / name) for name in names]
    inputs, regions = [paths[0], paths[1], paths[0]], {"a": (0, 0, 1, 1), "b": (0, 0, 1, 0.5)}
    with kj.Client(tiny_bundle, threads=1) as client:

        def finish():
            label_archive(client._batch(), inputs, out, regions, (None, None), 1)
            return out.read_bytes()

        whole = finish()
        written = ["'" + names[0], "é\n\\udcff.png", "'" + names[0]]
        assert column(out, "file") == [name for name in written for _ in "ab"]
        # Beside each quote and line break, and inside a character. Other bytes are all alike.
        cuts = [n for n in range(len(whole)) if set(whole[max(n - 1, 0) : n + 1]) & set(b'"\n\xc3')]
        for cut in cuts:
            out.write_bytes(whole[:cut])
            assert finish() == whole, cut


def test_a_full_disk_on_a_device_loses_nothing(tiny_bundle, archive, out, run):
    run()
    whole = out.read_bytes()
    out.unlink()
    code = (
        "import resource, sys; sys.modules.update(keras=None, tensorflow=None, matplotlib=None); "
        "from keras_janus.cli.app import main; "
        "from keras_janus.evaluation.predictions import ArchiveFile as File; "
        # Loading an engine writes too, so the disk fills up after that.
        f"fill = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, ({len(whole) - 90},) * 2); "
        "File.add = lambda *x, add=File.add: fill() or add(*x); main()"
    )
    command = [sys.executable, "-B", "-c", code, "classify", tiny_bundle, archive]
    done = subprocess.run(
        [*command, "--predictions", out, "--threads", "1"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.endswith("File too large. The same command goes on from there\n")
    assert out.read_bytes() == whole[:-90]
    assert run() == 0
    assert out.read_bytes() == whole


def test_photos_may_come_and_go_between_runs(run, archive, out, photo, after_row):
    def interrupt():
        raise KeyboardInterrupt

    after_row(2, interrupt)
    assert run() == 130
    assert column(out, "file") == ["class_2/00.png", "class_2/01.png"]
    (archive / "class_2" / "00.png").unlink()
    (archive / "class_3" / "02.png").unlink()
    shutil.copy(photo, archive / "class_2" / "0.png")
    assert run() == 0
    assert column(out, "file")[1:] == ["class_2/01.png", "class_2/0.png", "class_3/03.png"]


def test_a_removed_row_is_made_again(run, out):
    run()
    headings, first, *rest = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join([headings, *rest]))
    run()
    assert out.read_bytes() == b"".join([headings, *rest, first])


@pytest.mark.parametrize("hard_link", [False, True])
def test_replaced_and_repaired_photos_get_new_rows(run, archive, out, photos, hard_link):
    replaced, turned, broken, kept = sorted(archive.glob("*/*"))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 1
    picture, whole = Image.open(turned).convert("RGB"), broken.read_bytes()
    picture.save(turned, "JPEG", exif=exif)
    broken.write_bytes(whole[:200])
    assert run(*HALVES) == 1
    before, times = read(out), replaced.stat()
    if hard_link:
        out.with_name("link.csv").hardlink_to(out)

    shutil.copy(photos / "07.png", replaced)
    os.utime(replaced, ns=(times.st_atime_ns, times.st_mtime_ns))
    exif[ExifTags.Base.Orientation] = 3
    picture.save(turned, "JPEG", exif=exif)
    broken.write_bytes(whole)
    kept.touch()
    assert run(*HALVES) == 0
    after = read(out)
    out.unlink()
    run(*HALVES)
    assert after == [*before[6:], *read(out)[:6]]
    assert all(
        x["probability"] != y["probability"] for x, y in zip(after[2:], before, strict=False)
    )


def test_an_error_that_was_not_the_photos_fault_goes_too(run, out, monkeypatch):
    def decode(_):
        raise OSError("Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(ImageFileReader, "decode", decode)
        assert run() == 1
    assert run() == 0
    assert column(out, "error") == [""] * 4


def test_raw_and_jpeg_xl_photos_get_a_row_with_an_error(run, archive, out):
    (archive / "a.RAF").write_bytes(b"FUJIFILMCCD-RAW " + bytes(200))
    (archive / "b.jxl").write_bytes(b"\0\0\0\x0cJXL \r\n\x87\n" + bytes(200))
    assert run() == 1
    errors = {row["file"]: row["error"] for row in read(out) if row["error"]}
    assert ("RAW" in errors["a.RAF"], "JPEG XL" in errors["b.jxl"], len(errors)) == (True, True, 2)


def test_a_file_of_version_1_goes_on(archive, out):
    """The fixture has rows for the first three photos, and an error for the third."""
    stored = (DATA / "formats" / "predictions-1.csv").read_bytes()
    out.write_bytes(stored)
    headings, first, *_ = stored.splitlines(keepends=True)
    os.utime(archive / "class_2" / "01.png", (out.stat().st_mtime + 9,) * 2)
    assert classify(DATA / "formats" / "v2" / "bundle", archive, "--predictions", out) == 0
    assert out.read_bytes().startswith(headings + first)
    assert column(out, "file")[1:] == ["class_2/01.png", "class_3/02.png", "class_3/03.png"]
    assert (column(out, "error"), len(read(out)[-1])) == ([""] * 4, 12)


def saved_again(data, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(csv.reader(io.StringIO(data.decode())))
    return text.getvalue().encode()


@pytest.mark.parametrize(
    "change",
    [
        saved_again,
        lambda data: saved_again(data, quoting=csv.QUOTE_ALL),
        lambda data: data.replace(b"\r\n", b"\n"),
        lambda data: data.replace(b"class_2/01", b'"class_2/01'),
        lambda data: data.replace(b"01.png", b"\xe9.png"),
        lambda data: data + b"Total,4\r\n",
        lambda _: b"file,cost,true_index,index,label,probability,variant\r\n",
        lambda _: b"my notes",
    ],
)
def test_a_file_that_is_not_as_we_wrote_it_is_left_alone(run, out, change):
    run()
    out.write_bytes(changed := change(out.read_bytes()))
    with pytest.raises(ValueError, match="left as it is"):
        run()
    assert out.read_bytes() == changed


def test_another_model_input_or_setting_is_refused(run, tiny_bundle, archive, out, monkeypatch):
    run("--cost", 0.5)
    out.write_bytes(torn := out.read_bytes()[:-9])
    other = altered_bundle(tiny_bundle, out.with_name("other"), labels=tuple("abcdefg"))
    with pytest.raises(ValueError, match="another model's answers"):
        classify(other, archive, "--predictions", out, "--cost", 0.5)
    with pytest.raises(ValueError, match="Received: 'input=archive/class_2 cost"):
        classify(tiny_bundle, archive / "class_2", "--predictions", out, "--cost", 0.5)
    for flags in [(), ("--cost", 0.5, "--known-share", 0.9), ("--cost", 0.5, *HALVES)]:
        with pytest.raises(ValueError, match=r"begun with 'input=archive cost=0\.5'"):
            run(*flags)
    assert out.read_bytes() == torn
    monkeypatch.chdir(archive)
    assert classify(tiny_bundle, ".", "--predictions", out, "--cost", 0.5, "--threads", 1) == 0
    assert len(read(out)) == 4


def test_a_lesson_during_the_run_does_not_reach_the_file(tiny_bundle, photos, out, after_row):
    bundle, paths = out.with_name("vectors"), sorted(photos.iterdir())
    altered_bundle(tiny_bundle, bundle, output_kind="embedding")
    with pytest.raises(ValueError, match="embedding model"):
        classify(bundle, photos, "--predictions", out)
    assert not out.exists()
    with kj.Client(bundle) as client:
        for number, path in enumerate(paths[4:]):
            client.teach(path, ("=first", "second")[number % 2])
        before = list(map(client.classify, paths))
        after_row(1, lambda: client.teach(paths[2], "third"))
        assert classify(bundle, *paths * 7, "--predictions", out) == 0
        assert client.classify(paths[2]).label == "third"
    assert set(column(out, "label")) == {"'=first", "second"}
    assert set(column(out, "model")) == {before[0].model}
    assert column(out, "unknown") == [str(result.unknown) for result in before] * 7


def test_a_second_run_on_the_file_is_refused(run, out, after_row):
    def second():
        with pytest.raises(ValueError, match="Another `classify` is writing"):
            run()

    after_row(1, second)
    assert run() == 0
    assert len(read(out)) == 4


def test_a_file_that_is_saved_over_during_the_run_stops_it(run, out, after_row):
    after_row(1, lambda: shutil.copy(out, out.with_name("copy")).replace(out))
    with pytest.raises(ValueError, match="Another program has changed"):
        run()


def test_a_list_gives_its_names_and_the_labels_that_are_classes(tiny_bundle, archive, out, caplog):
    names = ["class_3/03.png", "gone.png", "class_2/00.png", "class_3/03.png"]
    rows = zip(names, ["class_5", "1", "holiday", ""], ["train", "test"] * 2, strict=True)
    (listed := archive / "list.csv").write_text(
        "\n".join(map(";".join, [("file", "label", "split"), *rows]))
    )
    assert classify(tiny_bundle, listed, "--predictions", out) == 1
    assert (column(out, "file"), column(out, "true_index")) == (names, ["5", "1", "", ""])
    assert [bool(error) for error in column(out, "error")] == [False, True, False, False]
    assert "'holiday'" in caplog.text


def test_folders_give_labels_as_they_do_for_evaluate(run, archive, out):
    def truths(*flags):
        out.unlink(missing_ok=True)
        run(*flags)
        return column(out, "true_index")

    assert truths("--label-column", "none") == [""] * 4
    (archive / "class_2").rename(archive / "Holiday")
    (archive / "class_3").rename(archive / "Wedding")
    assert truths() == [""] * 4
    (archive / "metadata.csv").write_text("file_name,label\nHoliday/00.png,6\nHoliday/01.png,0\n")
    assert truths() == ["6", "0", "", ""]


def test_the_cascades_rows_name_the_network_that_answered(photos, out):
    bundle = shutil.copytree(RELEASED / "bundle", out.with_name("bundle"))
    flags = "--offload", "unsure", "--cost", 0.3, "--runtime", "litert"
    classify(bundle, photos, "--predictions", out, *flags)
    with kj.Client(bundle, offload="unsure", cost=0.3, runtime="litert") as client:
        results = list(map(client.classify, sorted(photos.iterdir())))
    found = [(x["label"], float(x["cost"]), x["variant"] or None) for x in read(out)]
    assert found == [(x.label, x.plan.cost, x.plan.variant) for x in results]
    assert len(set(column(out, "cost"))) == 2


def test_a_video_model_gives_a_row_a_video(archive, out, capsys):
    model = kj.ViT.from_preset(DATA / "checkpoints" / "videomae")
    bundle = kj.export_bundle(model, out.with_name("bundle"), quantize=None)
    write(archive / "a.mp4", 90)
    (archive / "b.mp4").touch()
    assert classify(bundle, archive, "--predictions", out, "--clips", 1) == 1
    good, bad = read(out)
    assert int(good["index"]) == np.argmax(model(model.preprocess(archive / "a.mp4")))
    assert (good["error"], bad["file"], bad["index"]) == ("", "b.mp4", "")
    with pytest.raises(ValueError, match="sees whole frames"):
        classify(bundle, archive, *HALVES)
    with pytest.raises(ValueError, match="sees whole frames"):
        kj.Client(bundle).classify_many([], region=(0, 0, 1, 1))


def test_an_image_model_calls_a_named_video_a_video(tiny_bundle, tmp_path, out):
    assert classify(tiny_bundle, write(tmp_path / "film.mp4", 3), "--predictions", out) == 1
    assert "film.mp4 is a video" in column(out, "error")[0]


def test_what_cannot_be_labelled_leaves_no_file(run, tiny_bundle, archive, out):
    (empty := archive / "empty").mkdir()
    for given, cause in [(empty, "holds no images"), (archive / "typo", "No such file")]:
        with pytest.raises(ValueError, match=cause):
            classify(tiny_bundle, given, "--predictions", out)
    for flags in (["--json"], ["--fps", 1], ["--point", 1]):
        with pytest.raises(ValueError, match=f"Received it with {flags[0]}"):
            run(*flags)
    for target in (archive, os.devnull, tiny_bundle / "manifest.json", archive / "metadata.csv"):
        with pytest.raises(ValueError, match=r"--predictions (must|would)"):
            classify(tiny_bundle, archive, "--predictions", target)
    assert not out.exists()
    assert not (archive / "metadata.csv").exists()


def test_regions_of_listed_files_share_a_decoding(
    tiny_bundle, tiny_model, archive, capsys, monkeypatch
):
    paths, decoded, decode = sorted(archive.glob("*/*"))[:2], [], ImageFileReader.decode
    crops = [Image.open(path).crop((x, 0, x + 48, 64)) for path in paths for x in (0, 48)]
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.open(paths[1]).transpose(Image.Transpose.ROTATE_90).save(paths[1], exif=exif)
    (listed := archive / "list.txt").write_text("class_2/00.png\nclass_2/01.png\n")
    (archive / "bad.csv").write_text("no,files\n")
    monkeypatch.setattr(ImageFileReader, "decode", lambda x: decoded.append(x) or decode(x))
    assert classify(tiny_bundle, archive / "bad.csv", listed, *HALVES, "--json") == 1
    bad, *rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert "Cannot read the list" in bad["error"]
    assert [(x["file"], x["region"]) for x in rows] == [
        (str(path), name) for path in paths for name in ("left", "2")
    ]
    shares = np.exp(tiny_model(tiny_model.preprocess(crops)))
    found = [row["top"][0]["probability"] for row in rows]
    np.testing.assert_allclose(found, shares.max(1) / shares.sum(1), atol=1e-4)
    assert len(decoded) == 2
    classify(tiny_bundle, paths[0], *HALVES)
    assert capsys.readouterr().out.startswith(f"{paths[0]}, region left: class_")
