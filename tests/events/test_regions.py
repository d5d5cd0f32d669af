"""Streams that look at parts of the frame."""

import io
import threading

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.cloud.in_process import InProcessClient
from keras_janus.edge.streams import follow, only_results
from keras_janus.media import streams as sources
from tests.events.support import heads_of, result_of
from tests.streams.support import values, watched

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


def test_a_recipe_that_crops_the_centre_sees_the_side_only_as_a_region():
    frame = np.zeros((32, 160, 3), np.uint8)
    frame[:, :8] = 255
    options = {"read": np.max, "shape": (32, 32, 3), "resize": 32}
    assert values(watched([frame], **options)) == [0]
    assert values(watched([frame], regions={"all": (0, 0, 1, 1)}, **options)) == [255]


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

    frames, stop = [buffer.getvalue()] * 6, threading.Event()
    news = follow(answer, lambda: current[0], frames, stop, regions, skip_unchanged=True)
    for _ in only_results(news):
        current[0] = heads_of(size=8 + 8 * len(sides) if len(sides) > 1 else 8)
    assert len(decoded) == 6
    assert sides[:2] == [400, 25]
    assert sides[-2:] == [3200, 200]


def test_a_video_model_takes_no_region():
    with pytest.raises(ValueError, match="whole frames"):
        watched([], shape=(4, 32, 48, 3), regions=HALVES)


def test_a_server_is_sent_only_the_region(tiny_bundle):
    frames = [halves(200, 0), halves(200, 255), halves(0, 255)]
    with InProcessClient(tiny_bundle, point=0, codec="lzw") as client:
        results = list(client.stream(frames, region=HALVES["left"]))
        crops = [client.classify(frame[:, :48]) for frame in frames]
    assert {x.answered_by for x in results} == {"cloud"}
    np.testing.assert_array_equal([x.logits for x in results], [x.logits for x in crops])
