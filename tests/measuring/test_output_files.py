"""A path that a user names as an output stays what it was."""

import errno
import os
import stat
import subprocess
import sys

import pytest

import keras_janus as kj
from keras_janus.core.files import output_file, write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Links, pipes and modes are POSIX's")


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old").write_bytes(b"the longer former content")
    return path


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_mode_even_while_it_is_written_and_a_reader_its_content(old, mode):
    old.chmod(mode)
    os.utime(old, (0, 0))
    with old.open("rb") as reader, output_file(old) as scratch:
        assert stat.S_IMODE(scratch.stat().st_mode) == mode
        scratch.write_bytes(b"new")
        assert reader.read() == b"the longer former content"
    assert (old.read_bytes(), stat.S_IMODE(old.stat().st_mode)) == (b"new", mode)
    assert old.stat().st_mtime > 0


@pytest.mark.parametrize("kind", ["symlink", "dangling symlink", "hard link"])
def test_a_link_stays_a_link(old, tmp_path, kind):
    link = tmp_path / "link"
    link.hardlink_to(old) if kind == "hard link" else link.symlink_to("old")
    if kind == "dangling symlink":
        old.unlink()
    write_atomically(link, b"new")
    assert (old.read_bytes(), link.is_symlink()) == (b"new", kind != "hard link")
    assert link.samefile(old)
    assert sorted(tmp_path.iterdir()) == [link, old]


def test_a_circle_of_symlinks_is_refused_and_stays(tmp_path):
    (link := tmp_path / "link").symlink_to("link")
    with pytest.raises(OSError, match="symbolic links"):
        write_atomically(link, b"new")
    assert link.is_symlink()


@pytest.mark.parametrize("linked", [False, True])
def test_a_failed_write_changes_nothing(old, tmp_path, linked):
    def fail():
        with output_file(old) as scratch:
            scratch.write_bytes(b"half")
            raise KeyboardInterrupt

    if linked:
        (tmp_path / "link").hardlink_to(old)
    with pytest.raises(KeyboardInterrupt):
        fail()
    assert old.read_bytes() == b"the longer former content"
    assert len(list(tmp_path.iterdir())) == 1 + linked


def test_standard_output_is_added_to_in_order_when_it_is_a_log(old):
    code = (
        "from pathlib import Path; from keras_janus.core.files import write_atomically;"
        "print(1); write_atomically(Path('/dev/stdout'), b'2'); print(3)"
    )
    with old.open("ab") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert old.read_bytes() == b"the longer former content1\n23\n"


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
def test_only_a_folder_that_cannot_be_synced_is_no_failure(old, monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    if code == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            write_atomically(old, b"new")
    else:
        write_atomically(old, b"new")
    assert old.read_bytes() == b"new"


def test_evaluate_writes_into_a_pipe_and_behind_a_symlink(tiny_bundle, photos, old, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(old)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        kj.Bundle(tiny_bundle).evaluate(photos, cost=1, predictions=pipe, report=link, threads=1)
        assert len(reader.read().splitlines()) == 1 + 12
    assert (pipe.is_fifo(), link.is_symlink()) == (True, True)
    assert old.read_text().startswith("<!doctype html>")


def test_two_names_of_one_file_cannot_take_both_outputs(tiny_bundle, photos, old, tmp_path):
    (link := tmp_path / "link").hardlink_to(old)
    with pytest.raises(ValueError, match="a file each"):
        kj.Bundle(tiny_bundle).evaluate(photos, predictions=old, report=link)
