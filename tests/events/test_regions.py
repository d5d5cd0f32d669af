"""Streams that look at parts of the frame."""

import io

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.lessons import Lesson
from keras_janus.cloud.in_process import InProcess
from keras_janus.edge.streams import Stream, StreamOptions
from keras_janus.media import streams as sources
from keras_janus.media.preprocessing import WHOLE
from tests.events.support import heads_of, result_of
from tests.streams.support import watched

HALVES = {"left": (0, 0, 0.5, 1), "right": (0.5, 0, 1, 1)}


def halves(left, right):
    return np.repeat(np.full((32, 2, 3), [[left], [right]], np.uint8), 48, axis=1)


def test_a_region_is_answered_as_its_crop_is(tiny_bundle, photos):
    paths = sorted(photos.iterdir())[:3]
    pictures = [np.asarray(Image.open(path)) for path in paths]
    with kj.Client(tiny_bundle) as client:
        crops = [client.classify(x).logits for y in pictures for x in (y[:, :48], y[:, 48:])]
        both = list(client.stream(paths, regions=HALVES))
        alone = list(client.stream(paths, region=HALVES["right"]))
        for bad in ({"regions": [(0, 0, 1, 1)]}, {"region": (0, 0, 1, 1), "regions": HALVES}):
            with pytest.raises(ValueError, match="regions"):
                client.stream(paths, **bad)
    assert [x.region for x in both + alone] == ["left", "right"] * 3 + [None] * 3
    np.testing.assert_array_equal([x.logits for x in both + alone], crops + crops[1::2])


def side_is_seen(width=160, lessons=(), region=None):
    frame, heads = np.zeros((32, width, 3), np.uint8), heads_of(size=32, resize=40, lessons=lessons)
    frame[:, :2] = 255
    seen = []

    def answer(image, _):
        seen.append(image.pixels(heads.manifest.model).max() > 0)
        return result_of("a", heads)

    list(Stream(answer, lambda: heads, [frame] * 3, StreamOptions({None: region})).results())
    return all(seen)


def lessons(*regions):
    return [Lesson(str(i), "a", bool(x), region=x) for i, x in enumerate(regions)]


def test_a_model_that_crops_the_centre_sees_all_of_a_wide_frame(caplog):
    assert [side_is_seen(width) for width in (160, 43, 18, 32)] == [True, True, True, False]
    assert side_is_seen(32, lessons(WHOLE, WHOLE, None))
    assert side_is_seen(160, lessons(None), WHOLE)
    assert not caplog.messages


def test_frames_are_cropped_if_the_lessons_were(caplog):
    assert not side_is_seen(160, lessons(None, None, WHOLE))
    (warning,) = caplog.messages
    assert "teach with --region 0,0,1,1" in warning


@pytest.mark.parametrize(
    ("taught", "region", "told"),
    [
        ([HALVES["left"]], HALVES["right"], "0,0,0.5,1, and this stream looks at 0.5,0,1,1"),
        ([HALVES["left"]], None, "0,0,0.5,1, and this stream looks at 0,0,1,1"),
        ([HALVES["left"]], (0, 0, 0.51, 1), None),
        (list(HALVES.values()), HALVES["right"], None),
        ([WHOLE, None], HALVES["right"], None),
        ([WHOLE, HALVES["left"]], WHOLE, None),
    ],
)
def test_a_camera_is_told_once_if_no_lesson_has_its_region(taught, region, told, caplog):
    side_is_seen(160, lessons(*taught), region)
    assert [told in x for x in caplog.messages] == [True] * bool(told)


def test_stillness_and_smoothing_go_by_the_region():
    frames = [halves(200, 0), halves(200, 100), halves(200, 200)]
    options = {"skip_unchanged": True, "smooth_seconds": 1e9, "kind": "embedding", "fps": 1}
    results = list(watched(frames, regions=HALVES, **options))
    assert [x.reused for x in results] == [False, False, True, False, True, False]
    assert [x.logits[0] for x in results] == pytest.approx([200, 0, 200, 50, 200, 100])


def test_a_large_jpeg_is_decoded_once_and_as_finely_as_the_model_now_needs(monkeypatch):
    Image.new("RGB", (4096, 3200)).save(buffer := io.BytesIO(), "JPEG")
    current, decoded, load = [heads_of(size=8)], [], sources.load_image
    monkeypatch.setattr(sources, "load_image", lambda *x, **y: decoded.append(x) or load(*x, **y))
    regions, sides = {"all": (0, 0, 1, 1), "spot": (0, 0, 1 / 16, 1 / 16)}, []

    def answer(shot, _):
        sides.append(shot.image.height)
        return result_of("a", current[0])

    frames, options = [buffer.getvalue()] * 6, StreamOptions(regions, skip_unchanged=True)
    for _ in Stream(answer, lambda: current[0], frames, options).results():
        current[0] = heads_of(size=8 + 8 * len(sides) if len(sides) > 1 else 8)
    assert len(decoded) == 6
    assert sides[:2] == [400, 25]
    assert sides[-2:] == [3200, 200]


def test_a_video_model_takes_no_region():
    with pytest.raises(ValueError, match="whole frames"):
        watched([], shape=(4, 32, 48, 3), regions=HALVES)


def test_a_server_is_sent_only_the_region(tiny_bundle):
    frames = [halves(200, 0), halves(200, 255), halves(0, 255)]
    with kj.Client(tiny_bundle, point=0, codec="lzw", transport=InProcess) as client:
        results = list(client.stream(frames, region=HALVES["left"]))
        crops = [client.classify(frame[:, :48]) for frame in frames]
    assert {x.answered_by for x in results} == {"cloud"}
    np.testing.assert_array_equal([x.logits for x in results], [x.logits for x in crops])
