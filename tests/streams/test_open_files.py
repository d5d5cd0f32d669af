"""A file that the caller has opened is read through the object, whatever its descriptor holds."""

import gc
import gzip
import io
import os
import tempfile
import zipfile
from contextlib import closing

import pytest

from keras_janus.media.video import VideoError
from tests.streams.support import eventually, piped, released, values, watched
from tests.video.films import number_of, write

ALL = list(range(30))


@pytest.fixture(scope="module", params=["mp4", "ts"])
def film(request, tmp_path_factory):
    return write(tmp_path_factory.mktemp("films") / f"film.{request.param}", 30)


def test_a_file_that_only_the_stream_holds_is_not_mixed_up_with_the_next(film, tmp_path):
    other = write(tmp_path / "other.ts", 5)
    stream = watched(film.open("rb"), number_of)
    gc.collect()
    with other.open("rb"):
        assert values(stream) == ALL


@pytest.mark.parametrize("mode", ["rb", "r"])
@pytest.mark.parametrize("rewind", [True, False])
def test_a_file_is_read_from_its_start_and_left_open(film, mode, rewind):
    with film.open(mode) as file:
        getattr(file, "buffer", file).read(16)
        if rewind:
            file.seek(0)
        assert values(watched(file, number_of)) == ALL
        assert not file.closed


def test_files_that_are_not_their_descriptors(film, tmp_path):
    data = film.read_bytes()
    (tmp_path / "a.gz").write_bytes(gzip.compress(data))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", data)
    with (
        gzip.open(tmp_path / "a.gz") as compressed,
        zipfile.ZipFile(tmp_path / "a.zip") as archive,
        tempfile.NamedTemporaryFile() as named,
        tempfile.SpooledTemporaryFile() as spooled,
    ):
        named.write(data)
        spooled.write(data)
        for file in (compressed, archive.open("a"), named, spooled):
            assert values(watched(file, number_of)) == ALL


def test_a_pipe_keeps_what_was_peeked_at(tmp_path):
    with piped(write(tmp_path / "a.ts", 30).read_bytes()) as pipe:
        pipe.peek()
        assert values(watched(pipe, number_of)) == ALL


def test_a_silent_pipe_is_released(tmp_path):
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb", 0) as camera, os.fdopen(reading, "rb") as pipe:
        camera.write(write(tmp_path / "a.ts", 60).read_bytes())
        with closing(watched(pipe, live=True)) as stream:
            next(stream)
        eventually(released)


def test_a_file_that_cannot_be_read_is_refused(film, tmp_path):
    with film.open("rb") as file:
        late = watched(file)
    with pytest.raises(VideoError, match=r"Cannot read .*film.*closed"):
        next(late)
    with (tmp_path / "new").open("wb") as output:
        for source, words in ((file, "closed"), (output, "writing"), (io.StringIO(), "StringIO")):
            with pytest.raises(VideoError, match=f"Received: .*{words}"):
                watched(source)


def test_a_read_that_fails_is_no_end(film, capfd):
    compressed = gzip.compress(film.read_bytes())
    with pytest.raises(VideoError, match="Compressed file ended"):
        list(watched(gzip.GzipFile(fileobj=io.BytesIO(compressed[:-100]))))
    assert capfd.readouterr().err == ""


def test_an_open_file_is_read_as_its_path_is(tmp_path):
    path = write(
        tmp_path / "a.mp4", 60, milliseconds=[*range(0, 3000, 100), *range(3050, 6050, 100)]
    )
    with path.open("rb") as file:
        assert values(watched(file, number_of, fps=1)) == [0, 10, 20, 29, 39, 49, 59]
        assert values(watched(path, number_of, fps=1)) == [0, 10, 20, 29, 39, 49, 59]


def test_a_pipe_that_fails_or_is_closed_is_no_end(tmp_path, capfd):
    class Failing(io.RawIOBase):
        data = io.BytesIO(write(tmp_path / "a.ts", 30).read_bytes())

        def readable(self):
            return True

        def readinto(self, buffer):
            if count := self.data.readinto(buffer):
                return count
            raise OSError("unplugged")

    with pytest.raises(VideoError, match="Cannot read the open file: unplugged"):
        list(watched(Failing()))
    with piped(b"") as pipe:
        late = watched(pipe)
    with pytest.raises(VideoError, match=r"Cannot read file descriptor.*closed"):
        next(late)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", ["mkv", "ts"])
def test_a_compressed_pipe_is_a_pipe(tmp_path, suffix):
    with piped(gzip.compress(write(tmp_path / f"a.{suffix}", 30).read_bytes())) as pipe:
        assert values(watched(gzip.GzipFile(fileobj=pipe), number_of)) == ALL
