import io
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from keras_janus.media.folders import find_inputs
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.media.video import VideoError, is_video, read_clips, read_frames

av = pytest.importorskip("av")
from tests.video.films import CODECS, number_of, numbered, write  # noqa: E402

SAME_SIZE = Preprocessing((32, 48))


def clip_numbers(source, *counts, **options):
    clips = read_clips(source, SAME_SIZE, *counts, **options)
    return [[number_of(frame) for frame in clip] for clip in clips]


def frame_numbers(source, fps=None):
    return [number_of(frame) for _, frame in read_frames(source, fps)]


def add_sound(container, seconds):
    sound = container.add_stream("pcm_s16le", rate=8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.int16), layout="mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux(sound.encode(frame))


@pytest.mark.parametrize("suffix", CODECS)
def test_clips_are_evenly_spaced_in_every_container(tmp_path, suffix):
    path = write(tmp_path / f"film.{suffix}", 616)  # Long enough for seeks between the clips.
    assert is_video(path)
    expected = [[start + 2, start + 6, start + 10, start + 14] for start in (0, 300, 600)]
    assert clip_numbers(path, 4, 3) == expected
    assert clip_numbers(path.read_bytes(), 4, 1) == expected[1:2]


def test_h264_in_avi_has_no_display_times_yet_comes_in_order(tmp_path):
    path = write(tmp_path / "film.avi", 40, codec="libx264")
    assert frame_numbers(path) == list(range(40))
    assert frame_numbers(path, 3) == [0, 10, 20, 30]


def test_ten_clips_by_default_even_where_they_overlap(tmp_path):
    path = write(tmp_path / "film.mp4", 25)
    assert clip_numbers(path, 4) == [list(range(start + 2, start + 16, 4)) for start in range(10)]


@pytest.mark.parametrize(
    ("length", "expected"),
    [(1, [0] * 4), (2, [0, 0, 1, 1]), (4, [0, 1, 2, 3]), (12, [1, 4, 7, 10])],
)
def test_a_short_video_is_one_clip_spread_over_all_of_it(tmp_path, length, expected):
    assert clip_numbers(write(tmp_path / "film.mp4", length), 4) == [expected]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_frame_rate_is_sampled_by_time(tmp_path, suffix):
    times = [*range(0, 1000, 20), 1000, 1600, 2300, *range(3000, 4000, 20)]
    path = write(tmp_path / f"film.{suffix}", len(times), milliseconds=times)
    assert [seconds * 1000 for seconds, _ in read_frames(path)] == pytest.approx(times, abs=1)
    assert frame_numbers(path, 2)[:7] == [0, 25, 50, 51, 52, 53, 78]
    assert clip_numbers(path, 3, 1, clip_fps=2) == [[50, 51, 52]]


@pytest.mark.parametrize(
    ("fps", "expected"),
    [(None, range(61)), (1000, range(61)), (2, range(0, 61, 15)), (0.7, [0, 42]), (0.1, [0])],
)
def test_frames_stream_at_the_rate_asked_and_never_twice(tmp_path, fps, expected):
    assert frame_numbers(write(tmp_path / "film.mp4", 61), fps) == list(expected)


def test_a_live_recording_states_no_duration(tmp_path):
    path = write(tmp_path / "film.webm", 76, live="1")
    with av.open(str(path)) as container:
        assert container.duration is None
    assert clip_numbers(path, 4, 2) == [[2, 6, 10, 14], [62, 66, 70, 74]]


def test_sound_that_outlasts_the_picture_does_not_stretch_the_clips(tmp_path):
    path = write(tmp_path / "film.mkv", 76, prepare=lambda container, _: add_sound(container, 9))
    assert clip_numbers(path, 4, 2) == [[2, 6, 10, 14], [62, 66, 70, 74]]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_come_upright(tmp_path, turns, mirrored):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :16, 0] = stored[:16, 32:, 1] = 255

    def tag(_, stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    [(_, frame)] = read_frames(write(tmp_path / "film.mp4", [stored], prepare=tag))
    upright = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]
    assert frame.shape == upright.shape
    assert np.abs(frame.astype(int) - upright).mean() < 8


def test_wide_pixels_are_made_square(tmp_path):
    def tag(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    [(_, frame)] = read_frames(write(tmp_path / "film.mp4", 1, prepare=tag))
    assert frame.shape == (32, 72, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_the_length(tmp_path):
    script = """if True:
        import sys
        from keras_janus.media.preprocessing import Preprocessing
        from keras_janus.media.video import read_clips, read_frames
        for path in sys.argv[1:]:
            frames = sum(1 for _ in read_frames(path))
            clips = sum(1 for _ in read_clips(path, Preprocessing((240, 320)), 4, frames // 10))
            print(frames, clips, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    frame = np.zeros((240, 320, 3), np.uint8)
    paths = [write(tmp_path / f"{count}.mov", [frame] * count) for count in (50, 800)]
    output = subprocess.check_output([sys.executable, "-c", script, *paths], text=True)
    (*_, short_kb), (frames, clips, long_kb) = (map(int, x.split()) for x in output.splitlines())
    assert (frames, clips) == (800, 80)
    assert (long_kb - short_kb) * 1024 < 60 * frame.nbytes


def test_bytes_are_decoded_from_the_nearest_key_frame_within_a_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_janus.media.video.MAX_DECODED_PIXELS", 60 * 32 * 48)
    usual, sparse = (write(tmp_path / f"{gop}.mp4", 616, gop=gop) for gop in (12, 1000))
    assert clip_numbers(usual.read_bytes(), 4, 1) == clip_numbers(sparse, 4, 1)
    with pytest.raises(VideoError, match="key frames are too far apart"):
        clip_numbers(sparse.read_bytes(), 4, 1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "AVIF", "TIFF", "BMP"])
def test_images_are_not_videos_even_when_animated_or_misnamed(tmp_path, kind):
    first, second = (Image.fromarray(numbered(index)) for index in (5, 9))
    more = {} if kind in ("JPEG", "BMP") else {"save_all": True, "append_images": [second]}
    first.save(tmp_path / "image.mp4", kind, **more)
    assert not is_video(tmp_path / "image.mp4")


def test_content_decides_what_is_a_video(tmp_path):
    path = write(tmp_path / "film.mp4", 2).rename(tmp_path / "フィルム: 100%d.JPG")
    assert is_video(path)
    assert frame_numbers(str(path)) == [0, 1]
    assert not any(map(is_video, [tmp_path, tmp_path / "absent.mp4", b"", b"\0\0\0\x18ftypheic"]))


def test_bad_files_are_named(tmp_path):
    whole = write(tmp_path / "film.mp4", 300, movflags="faststart").read_bytes()
    sound = io.BytesIO()
    with av.open(sound, "w", format="matroska") as container:
        add_sound(container, 1)
    cases = {
        "it is empty": b"",
        "not a video in a known format": b"some notes",
        "it is truncated": whole[:-500],
        "Invalid data|End of file": whole[:12],
        "no video track": sound.getvalue(),
    }
    for cause, content in cases.items():
        (tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(VideoError, match=rf"bad\.mp4: .*({cause})"):
            clip_numbers(tmp_path / "bad.mp4", 4)
    with pytest.raises(VideoError, match=r"absent\.mp4: No such file"):
        frame_numbers(tmp_path / "absent.mp4")


def test_damaged_bytes_give_a_clip_or_a_video_error(tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    for suffix in ("mp4", "mkv", "avi", "ts"):
        whole = np.frombuffer(write(tmp_path / f"film.{suffix}", 30).read_bytes(), np.uint8)
        for _ in range(25):
            damaged = whole.copy()
            damaged[rng.integers(len(whole), size=8)] = rng.integers(256, size=8)
            try:
                (clip,) = read_clips(damaged.tobytes(), SAME_SIZE, 4, 1, max_pixels=10**6)
                outcomes.add(clip.shape)
            except VideoError:
                outcomes.add("refused")
    assert outcomes == {(4, 32, 48, 3), "refused"}


@pytest.mark.parametrize("suffix", ["mp4", "webm", "mov", "flv"])
def test_a_damaged_packet_costs_only_the_frames_near_it(tmp_path, suffix, caplog):
    path = write(tmp_path / f"film.{suffix}", 48)
    with av.open(str(path)) as container:
        packet = [bytes(packet) for packet in container.demux(video=0)][20]
    path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet)), 1))
    numbers = frame_numbers(path)
    assert (numbers[:12], numbers[-24:]) == (list(range(12)), list(range(24, 48)))
    assert f"Damaged frames are skipped in {path}" in caplog.text


@pytest.mark.parametrize("suffix", ["ts", "mpg"])
def test_joined_recordings_follow_one_another(tmp_path, suffix):
    parts = [[numbered(i) for i in part] for part in (range(300), range(300, 616))]
    joined = b"".join(write(tmp_path / f"part.{suffix}", part).read_bytes() for part in parts)
    assert clip_numbers(joined, 4, 3) == [[s + 2, s + 6, s + 10, s + 14] for s in (0, 300, 600)]
    assert frame_numbers(joined, 1 / 6) == [0, 180, 360, 540]


def test_a_bare_stream_has_the_rate_that_its_encoder_states(tmp_path):
    path = write(tmp_path / "film.h264", 46, codec="libx264")
    assert frame_numbers(path, 2) == [0, 15, 30, 45]
    assert clip_numbers(path, 4, 2) == [[2, 6, 10, 14], [32, 36, 40, 44]]


def test_a_recording_of_jpegs_is_a_video_by_its_name(tmp_path):
    with (path := tmp_path / "clip.MJPEG").open("wb") as file:
        for index in range(30):
            Image.fromarray(numbered(index)).save(file, "JPEG")
    assert frame_numbers(path) == list(range(30))
    assert frame_numbers(path, 1) == [0, 25]
    assert clip_numbers(path, 2, 1, clip_fps=12.5) == [[14, 16]]
    assert (list(find_inputs(tmp_path)), list(find_inputs(tmp_path, videos=True))) == ([], [path])


def test_flat_grey_is_not_a_transport_streams_sync_byte(tmp_path):
    for kind in ("BMP", "TIFF", "PPM", "TGA"):
        Image.new("RGB", (64, 64), (71, 71, 71)).save(tmp_path / "grey", kind)
        assert not is_video(tmp_path / "grey")


def test_a_playlist_cannot_reach_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "film.ts", 30)
    concat = b"ffconcat version 1.0\nfile film.ts\n"
    with av.open(io.BytesIO(concat)) as unguarded:
        assert next(unguarded.decode(video=0)).width == 48
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n".encode()
    for playlist in (concat, hls):
        with pytest.raises(VideoError, match="not a video in a known format"):
            clip_numbers(playlist, 4)
    with pytest.raises(VideoError, match="No such file"):
        clip_numbers(f"file:{path}", 4)


@pytest.mark.parametrize(
    ("call", "received"),
    [
        (lambda: read_frames("film.mp4", 0), "fps=0"),
        (lambda: read_frames("film.mp4", float("nan")), "fps=nan"),
        (lambda: read_clips("film.mp4", SAME_SIZE, 4, 0), "num_clips=0"),
        (lambda: read_clips("film.mp4", SAME_SIZE, 2.5), "num_frames=2.5"),
        (lambda: next(read_frames(7)), "int"),
    ],
)
def test_bad_arguments_are_named(call, received):
    with pytest.raises(ValueError, match=f"Received: {received}"):
        call()


def test_without_pyav_a_video_is_recognised_and_the_extra_is_named(tmp_path):
    script = """if True:
        import sys
        sys.modules.update(av=None, keras=None, tensorflow=None)
        from keras_janus.media.video import is_video, read_frames
        print(is_video(sys.argv[1]))
        next(read_frames(sys.argv[1]))
    """
    command = [sys.executable, "-c", script, write(tmp_path / "film.mp4", 2)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "True\n"
    assert "PyAV (the `video` extra)" in result.stderr.splitlines()[-1]
