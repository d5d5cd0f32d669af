"""What `collect` keeps of a stream."""

import errno
import itertools
import re
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from keras_janus.edge import collecting
from keras_janus.edge.collecting import Collector
from keras_janus.edge.streams import Stream, StreamOptions
from keras_janus.teaching.pictures import collected_region
from tests.events.support import heads_of, result_of

HEADS = heads_of(("kiwi", "pear"))


def scene(seed, noise=0):
    coarse = Image.fromarray(np.random.default_rng(seed).integers(30, 220, (4, 4, 3), np.uint8))
    pixels = np.asarray(coarse.resize((128, 96), Image.Resampling.BICUBIC))
    noisy = pixels + np.random.default_rng(noise).normal(0, noise, pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def doubting(doubt, heads=HEADS, **more):
    """Its two probabilities are `1 - doubt / 100` apart."""
    logits = np.log([1 - doubt / 200, doubt / 200])
    return replace(result_of("", heads, **more), logits=logits)


def collect(folder, results, first_seed=0):
    with Collector(folder) as collector:
        for seed, result in enumerate(results, first_seed):
            collector.offer(result, scene(seed), None)


def kept(folder):
    return sorted(path.name.split("_")[-2] for path in folder.glob("*.jpg"))


def test_a_stream_saves_each_regions_distinct_frames_once_even_after_a_restart(tmp_path):
    regions = {"left": (0.0, 0.0, 0.5, 1.0), "belt_2": (0.5, 0.25, 1.0, 1.0)}
    frames = [scene(0), scene(0, noise=8), scene(1), scene(0, noise=9)]
    for _ in range(2):
        options = StreamOptions(regions, collect=tmp_path)
        list(Stream(lambda *_: doubting(63), lambda: HEADS, frames, options).results())
    paths = sorted(tmp_path.iterdir())
    for path, name in zip(paths, ["left", "belt-2"] * 2, strict=True):
        assert re.fullmatch(
            rf"20\d{{6}}T\d{{6}}\.\d+Z_{name}_kiwi_unsure-63_\w{{4}}\.jpg", path.name
        )
    assert [collected_region(path) for path in paths] == [*regions.values()] * 2
    assert np.abs(np.array(Image.open(paths[2]), int) - np.array(frames[2])[:, :64]).mean() < 3


def test_the_hardest_frames_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "MAX_PICTURES", 5)
    results = [doubting(x) for x in (10, 90, 40, 5, 60, 20)]
    collect(tmp_path, [*results, doubting(1, unknown=True), doubting(2, sure=False), doubting(3)])
    assert kept(tmp_path) == ["sure-40", "unknown-01", "unsure-02", "unsure-60", "unsure-90"]
    assert collected_region(next(tmp_path.iterdir())) is None


def test_no_region_and_no_kind_of_doubt_crowds_out_another(tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "MAX_PICTURES", 6)
    flood = [doubting(99, unknown=True, region="a")] * 12
    collect(tmp_path, [doubting(1, region="b"), doubting(55, region="a"), *flood])
    assert kept(tmp_path) == ["sure-01", *["unknown-99"] * 4, "unsure-55"]


def test_the_bytes_are_bounded_too(tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "MAX_BYTES", 20_000)
    collect(tmp_path, map(doubting, range(1, 30)))
    assert 10_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 20_000
    assert kept(tmp_path)[-1] == "sure-29"


def test_what_the_user_has_moved_renamed_or_added_is_never_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "MAX_PICTURES", 3)
    collect(tmp_path, [doubting(1)] * 3)
    moved, renamed, left = sorted(tmp_path.iterdir())
    (tmp_path / "pear").mkdir()
    theirs = [
        moved.rename(tmp_path / "pear" / moved.name),
        renamed.rename(tmp_path / renamed.name.replace("kiwi", "pear")),
        tmp_path / "holiday.jpg",
    ]
    scene(50).save(theirs[-1])
    collect(tmp_path, [doubting(90)] * 5, first_seed=3)
    assert all(path.exists() for path in theirs)
    assert not left.exists()
    assert len(list(tmp_path.glob("*unsure-90*"))) == 3


@pytest.mark.parametrize("label", ["../a/b", "果" * 200, 'a:"b"?*\n', "é_sure-1_"])
def test_any_label_gives_a_name_that_is_known_again(tmp_path, monkeypatch, label):
    monkeypatch.setattr(collecting, "MAX_PICTURES", 1)
    for seed in range(2):
        collect(tmp_path, [doubting(1 + seed, heads_of((label, "b")), region=label)], seed)
    (path,) = tmp_path.iterdir()
    assert re.fullmatch(r"[\w .-]+_sure-02_\w{4}\.jpg", path.name)


def test_a_stuck_disk_delays_no_frame_and_the_hardest_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "_MOST_WAITING_PIXELS", 2 * 128 * 96)
    stuck, free, save = threading.Event(), threading.Event(), collecting._save
    monkeypatch.setattr(collecting, "_save", lambda *x: (stuck.set(), free.wait(30), save(*x)))
    with Collector(tmp_path) as collector:
        for seed, doubt in enumerate((1, 70, 5, 80, 9)):
            collector.offer(doubting(doubt), scene(seed), None)
            assert stuck.wait(30)
        assert kept(tmp_path) == []
        free.set()
    assert kept(tmp_path) == ["sure-01", "unsure-70", "unsure-80"]


def test_a_full_disk_gives_one_warning_and_a_bad_folder_an_error(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(collecting, "_save", fail)
    collect(tmp_path, itertools.repeat(doubting(1), 3))
    assert (caplog.text.count("No space left"), list(tmp_path.iterdir())) == (1, [])
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"must be a folder.*collect=.*file"):
        Collector(tmp_path / "file")
