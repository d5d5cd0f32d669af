import io
import itertools
import threading

import numpy as np
import pytest

from keras_janus.media.preprocessing import Preprocessing
from keras_janus.media.video import VideoError, read_frames
from tests.streams.support import eventually, piped, released, slowly, values, watched
from tests.video.films import number_of, numbered, write


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    return write(tmp_path_factory.mktemp("films") / "film.mp4", 60)


def test_a_file_drops_nothing_however_slow_the_model(film):
    results = list(watched(film, slowly(number_of, 0.005)))
    assert values(results) == list(range(60))
    assert [r.seconds for r in results] == pytest.approx(np.arange(60) / 30)
    assert not any(r.dropped or r.reused for r in results)


@pytest.mark.parametrize(
    "form", [str, lambda p: p.read_bytes(), lambda p: io.BytesIO(p.read_bytes())]
)
def test_fps_thins_a_video_in_any_form(film, form):
    assert values(watched(form(film), number_of, fps=2)) == [0, 15, 30, 45]


def test_an_open_file_is_read_whole(film):
    with film.open("rb") as file:
        assert values(watched(file, number_of, fps=2)) == [0, 15, 30, 45]


@pytest.mark.parametrize("suffix", ["ts", "mkv", "flv", "h264"])
def test_a_recording_in_a_pipe_drops_nothing(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", 40, codec="libx264")
    with piped(path.read_bytes()) as pipe:
        results = list(watched(pipe, slowly(number_of, 0.002)))
    assert values(results) == list(range(40))
    assert [r.seconds for r in results] == pytest.approx(np.arange(40) / 30, abs=2e-3)


def test_a_title_that_is_not_utf_8_does_no_harm(tmp_path):
    path = write(tmp_path / "a.mkv", 3, prepare=lambda file, _: file.metadata.update(title="cafe"))
    data = path.read_bytes().replace(b"cafe", b"caf\xe9")
    assert data != path.read_bytes()
    with piped(data) as pipe:
        assert values(watched(pipe, number_of)) == values(watched(data, number_of)) == [0, 1, 2]


def test_a_pipe_is_turned_upright_as_a_file_is(tmp_path):
    path = write(tmp_path / "a.mp4", 3, prepare=lambda _, stream: stream.set_display_rotation(180))
    with path.open("rb") as file:
        seen = [result.logits for result in watched(file, np.array)]
    np.testing.assert_array_equal(seen, [frame for _, frame in read_frames(path)])
    assert number_of(seen[1][::-1, ::-1]) == 1


@pytest.mark.parametrize("data", [b"", b"not a video\n" * 100])
def test_a_pipe_without_video_is_refused(data):
    with piped(data) as pipe, pytest.raises(VideoError, match="Cannot read file descriptor"):
        list(watched(pipe))


@pytest.mark.parametrize(("flags", "kept"), [("faststart", 0.5), ("0", 1)])
def test_an_mp4_that_a_pipe_cannot_give_whole_is_refused(tmp_path, flags, kept):
    noise = np.random.default_rng(0).integers(0, 256, (30, 128, 128, 3), np.uint8)
    data = write(tmp_path / "a.mp4", noise, movflags=flags).read_bytes()
    with piped(data[: int(kept * len(data))]) as pipe, pytest.raises(VideoError, match="cut short"):
        list(watched(pipe))


def test_frames_are_cropped_once(photo):
    (result,) = watched([photo], np.array, resize=40)
    np.testing.assert_array_equal(result.logits, Preprocessing((32, 48), 40).pixels(photo))


def test_the_times_of_an_iterable():
    frames = [numbered(i) for i in range(6)]
    assert [r.seconds for r in watched(np.stack(frames), fps=2)] == [0, 0.5, 1, 1.5, 2, 2.5]
    pairs = list(zip([3, 3.2, 4.1, 4.2, 4.3, 9], frames, strict=True))
    assert [r.seconds for r in watched(pairs, fps=1)] == [3, 4.1, 9]
    with pytest.raises(VideoError, match="never fall"):
        list(watched(pairs[::-1]))


def test_a_buffer_may_be_filled_again():
    def camera(buffer):
        for index in range(20):
            buffer[:] = numbered(index)
            yield buffer

    assert values(watched(camera(numbered(0)), slowly(number_of, 0.002))) == list(range(20))


def test_an_unreadable_image_is_skipped_but_a_wrong_array_raises(photo, caplog):
    assert [r.dropped for r in watched([photo, b"junk", photo])] == [0, 1]
    assert "Skipped" in caplog.text
    with pytest.raises(ValueError, match="float64"):
        list(watched([np.zeros((8, 8, 3))]))


def test_the_next_frame_is_read_while_this_one_computes_and_no_more():
    taken = []
    stream = watched(taken.append(i) or numbered(i) for i in itertools.count())
    next(stream)
    eventually(lambda: len(taken) == 2)
    stream.close()
    eventually(released)
    assert len(taken) == 2


def test_a_live_source_gives_its_newest_frame_and_counts_the_rest():
    computing, finished = threading.Event(), threading.Event()

    def camera():
        yield numbered(0)
        computing.wait()
        yield from map(numbered, range(1, 50))
        finished.set()

    def read(pixels):
        computing.set()
        finished.wait()
        return number_of(pixels)

    results = list(watched(camera(), read, live=True))
    assert values(results) == [0, 49]
    assert [r.dropped for r in results] == [0, 48]


def test_a_file_can_stand_in_for_a_camera(tmp_path):
    path = write(tmp_path / "a.mp4", 30, rate=100)
    results = list(watched(path, slowly(number_of, 0.1), live=True))
    assert values(results)[-1] == 29
    assert len(results) + sum(r.dropped for r in results) == 30 > len(results)


@pytest.mark.parametrize("how", ["break", "interrupt"])
def test_leaving_releases_the_source(how):
    closed = threading.Event()

    def camera():
        try:
            yield from map(numbered, itertools.count())
        finally:
            closed.set()

    def interrupted(_):
        raise KeyboardInterrupt

    source = camera()
    if how == "break":
        for _ in watched(source):
            break
    else:
        with pytest.raises(KeyboardInterrupt):
            next(watched(source, interrupted))
    assert closed.wait(30)
    eventually(released)


def test_a_source_s_own_error_follows_its_frames():
    def camera():
        yield numbered(7)
        raise OSError("unplugged")

    stream = watched(camera(), number_of)
    assert values([next(stream)]) == [7]
    with pytest.raises(OSError, match="unplugged"):
        next(stream)


def clips(source, **options):
    results = watched(source, lambda clip: [*map(number_of, clip)], shape=(4, 32, 48, 3), **options)
    return [result.logits.astype(int).tolist() for result in results]


def test_a_video_model_gets_a_sliding_window(film):
    assert clips(film) == [[i, i + 4, i + 8, i + 12] for i in range(0, 48, 4)]
    assert clips(film, fps=1) == [[0, 4, 8, 12], [20, 24, 28, 32]]


def test_windows_of_short_slow_and_broken_sources():
    frames = [numbered(i) for i in range(8)]
    assert clips(frames[:5]) == [[0, 1, 2, 3], [1, 2, 3, 4]]
    assert clips(frames[:2]) == [[0, 0, 1, 1]]
    assert clips(frames[:4], fps=3.75) == [[0, 1, 1, 2], [1, 2, 2, 3]]
    times = np.array([0, 1, 2, 3, 100, 101, 102, 103]) / 7.5
    assert clips(zip(times, frames, strict=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("missing.mp4", {}, "missing.mp4: it is no file"),
        (".", {}, "is a folder"),
        (None, {}, "NoneType"),
        (numbered(0), {}, r"shape \(32, 48, 3\)"),
        ("concat://a|b", {}, "must start with one of rtsp"),
        ([], {"fps": 0}, "fps=0"),
        ([], {"smooth_seconds": -1}, "smooth_seconds=-1"),
        ([], {"smooth_seconds": float("nan")}, "smooth_seconds=nan"),
    ],
)
def test_mistakes_are_refused_at_the_call(source, options, words):
    with pytest.raises(ValueError, match=words):
        watched(source, **options)


def test_a_missing_camera_is_named():
    with pytest.raises(VideoError, match=r"camera .*9999"):
        next(watched("9999"))
