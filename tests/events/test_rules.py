"""Frames are letters, ten a second, and "." is ignored. A label must hold for three steps."""

import itertools
import json
import threading
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from keras_janus.edge import events as module
from keras_janus.edge.events import EventFinder, payload
from keras_janus.edge.streams import Answered, Stream, StreamOptions
from tests.events.support import heads_of, result_of
from tests.pages import ROOT, blocks

HEADS = heads_of()


def found(results, heads=HEADS, hold=0.3, ignore=(".",), images=None):
    images = itertools.repeat(None) if images is None else map(Image.fromarray, images)
    news = (Answered(*pair) for pair in zip(results, images, strict=False))
    return list(EventFinder(lambda: heads, hold, ignore).events(news))


def timed(frames, heads=HEADS, start=0, step=0.1, **more):
    return [result_of(x, heads, seconds=start + i * step, **more) for i, x in enumerate(frames)]


def told(events):
    """Such as "+a2 -a6": the kind, the label and the frame."""
    return " ".join(
        f"{'-+'[x.kind == 'start']}{x.label or '?'}{round(10 * x.seconds)}" for x in events
    )


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ("..aaaa....", "+a2 -a6"),
        ("..aaa.....", ""),
        ("abcabcabcabc", ""),
        ("abababababab", ""),
        ("aaa.aaa.aaa....", "+a0 -a11"),  # It never holds without a flicker.
        ("aaaa...aaaa....", "+a0 -a11"),
        ("aaaa....aaaa....", "+a0 -a4 +a8 -a12"),
        ("aaaabbbb....", "+a0 -a4 +b4 -b8"),
        ("aaaabbbabbbabbbaa....", "+a0 -a17"),  # One item, between two labels.
        ("aaaabbbabbbbb....", "+a0 -a8 +b8 -b13"),
        ("ABCABC....", "+?0 -?6"),
        ("aAaAaAaAa....", "+a0 -a9"),
        ("aaaaAAAA....", "+a0 -a4 +?4 -?8"),
        ("aaaaaa", "+a0 -a5"),
        ("aaaaaa..", "+a0 -a6"),
    ],
)
def test_items(frames, expected):
    assert told(found(timed(frames))) == expected


@settings(max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(".abc"), st.integers(4, 9))))
def test_each_steady_run_is_one_item(runs):
    frames, expected = "".join(x * count for x, count in runs) + "....", []
    for label, run in itertools.groupby(enumerate(frames), lambda pair: pair[1]):
        places = [place for place, _ in run]
        expected += [f"+{label}{places[0]}", f"-{label}{places[-1] + 1}"] * (label != ".")
    events = found(timed(frames))
    assert told(events) == " ".join(expected)
    assert [x.id for x in events[::2]] == [x.id for x in events[1::2]]
    assert len({x.id for x in events + found(timed(frames))}) == len(events)


def test_with_no_hold_each_change_counts():
    assert told(found(timed("ab.a"), hold=0)) == "+a0 -a1 +b1 -b2 +a3 -a3"


@pytest.fixture(scope="module")
def scene():
    coarse = np.random.default_rng(0).integers(60, 180, (9, 16, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((320, 180), Image.Resampling.BICUBIC))


def with_item(scene, side=30):
    scene = scene.copy()
    scene[70 : 70 + side, 10 : 10 + 2 * side] = 250, 240, 20
    return scene


LIGHTS = {
    "dimmer": lambda x: x * 0.4,
    "brighter": lambda x: x * 1.7,
    "glare": lambda x: x + 50.0,
    "warmer": lambda x: x * [1.1, 0.9, 0.65],
    "from one side": lambda x: x * np.linspace(0.5, 1.2, x.shape[1])[:, None],
    "another tone curve": lambda x: 255 * (x / 255) ** 1.6,
    "noise": lambda x: x + np.random.default_rng(1).normal(0, 12, x.shape),
}


@pytest.mark.parametrize("light", LIGHTS.values(), ids=LIGHTS)
def test_an_unknown_item_on_an_ignored_scene_is_an_event_and_another_light_is_none(scene, light):
    lit, item = (light(x).clip(0, 255).astype(np.uint8) for x in (scene, with_item(scene)))
    images = [x for x in (scene, lit, item, lit, scene, lit) for _ in range(5)]
    frames = "aaaaa" + "A" * 15 + "aaaaa" + "BBBBB"
    assert told(found(timed(frames), ignore="a", images=images)) == "+?10 -?15"


@pytest.mark.parametrize(
    ("value", "expected"), [(0, ""), (200, "+?1 -?5"), ((0, 0, 200), "+?1 -?5")]
)
def test_darkness_is_no_item_and_a_plain_thing_that_hides_the_scene_is(scene, value, expected):
    images = [scene] + [np.full_like(scene, value)] * 5
    assert told(found(timed("aAAAAA"), ignore="a", images=images)) == expected


def test_a_scene_that_was_never_known_is_reported_once(scene):
    images = [x for x in (scene, with_item(scene)) * 2 + (scene,) for _ in range(5)]
    events = found(timed("AAAAAbbbbb" * 2 + "AAAAA"), ignore="a", images=images)
    assert told(events) == "+?0 -?5 +b5 -b10 +b15 -b20"


def test_an_event_has_its_surest_frame_so_far():
    leads = [0, 40, 60, 50, 45, 90, 70, 0, 0, 0, 0, 30, 20, 20, 20]
    results = [
        replace(x, logits=np.array([0.1, lead, 0, 0]))
        for x, lead in zip(timed("a" * len(leads)), leads, strict=True)
    ]
    events = found(results, images=[np.full((4, 4, 3), x, np.uint8) for x in leads])
    assert [x.image.getpixel((0, 0))[0] for x in events] == [60, 90, 30, 30]


def test_an_unknown_item_has_the_frame_that_shows_most_of_it(scene):
    images = [scene] + [with_item(scene, side) for side in (25, 30, 60, 40, 25)]
    start, _ = found(timed("aAAAAA"), ignore="a", images=images)
    np.testing.assert_array_equal(start.image, images[3])


def test_outputs_that_are_not_numbers_show_nothing():
    results = timed("aaaaaaaaaaaa")
    results[1:6] = [replace(x, logits=np.full(4, np.nan)) for x in results[1:6]]
    assert told(found(results, ignore=())) == "+a6 -a11"


def test_the_best_classes_are_the_mean_over_the_hold():
    shares = [[0.1, 0.4, 0.2, 0.3], *[[0.01, 0.8, 0.15, 0.04]] * 3, [0.25, 0.26, 0.24, 0.25]]
    results = [replace(x, logits=np.log(y)) for x, y in zip(timed("aaaaa"), shares, strict=True)]
    start, end = found(results)
    assert [x["label"] for x in start.top] == list("abc.")
    expected = sorted(np.mean(shares[:4], axis=0), reverse=True)
    assert [x["probability"] for x in start.top] == pytest.approx(expected)
    assert end.top == start.top


def test_each_output_of_a_sigmoid_model_has_its_own_events():
    heads = heads_of(kind="sigmoid")
    frames = [""] * 4 + ["a"] * 2 + ["ab."] * 4 + ["b"] * 4 + [""] * 4
    assert told(found(timed(frames, heads), heads)) == "+a4 +b6 -a10 -b14"


def test_regions_are_followed_apart():
    pairs = zip(timed("aaaaa.....", region="left"), timed("..aaaaaaaa", region="far"), strict=True)
    events = found(itertools.chain(*pairs))
    assert told(events) == "+a0 +a2 -a5 -a9"
    assert [(x.region, x.reason) for x in events[2:]] == [("left", "gone"), ("far", "stopped")]


def test_a_gap_in_the_times_is_an_outage_but_a_slow_camera_or_device_is_none():
    events = found(timed("aaaaa") + timed("aaaaa", start=5))
    assert (told(events), events[1].reason) == ("+a0 -a4 +a50 -a54", "outage")
    assert told(found(timed("aaaaa", step=10))) == "+a0 -a400"
    busy = timed("aaaaa") + timed("a", start=5, dropped=45)
    assert told(found(busy)) == "+a0 -a50"


def test_a_silent_camera_ends_what_is_open_before_it_is_back(monkeypatch):
    monkeypatch.setattr(module, "OUTAGE_SECONDS", 0.05)
    back, picture = threading.Event(), np.zeros((8, 8, 3), np.uint8)

    def camera():
        yield picture
        assert back.wait(30)
        yield picture

    def answer(*_):
        return result_of("a", HEADS)

    news = Stream(answer, lambda: HEADS, camera(), StreamOptions({None: None}, live=True)).news()
    events = EventFinder(lambda: HEADS, 0, ()).events(news)
    assert [next(events).reason for _ in range(2)] == [None, "outage"]
    back.set()
    assert [x.reason for x in events] == [None, "stopped"]


def test_a_failing_stream_ends_what_is_open_and_then_raises():
    def results():
        yield from map(Answered, timed("aaaaa"))
        raise ValueError("cut short")

    events = EventFinder(lambda: HEADS, 0.3, ()).events(results())
    assert told([next(events), next(events)]) == "+a0 -a4"
    with pytest.raises(ValueError, match="cut short"):
        next(events)


def test_an_item_outlasts_a_change_of_model_whose_classes_differ(caplog):
    later, current = heads_of(("b", "d", "a")), [HEADS]

    def results():
        yield from map(Answered, timed("aaaaabb"))
        current[0] = later
        yield from map(Answered, timed("aaaabbbb", later, start=0.7))

    events = list(EventFinder(lambda: current[0], 0.3, ["."]).events(results()))
    assert told(events) == "+a0 -a11 +b11 -b14"
    assert [x.model for x in events] == [HEADS.model_id] * 2 + [later.model_id] * 2
    (warning,) = caplog.messages
    assert "ignore='.'" in warning


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"heads": heads_of(("kiwi", "empty")), "ignore": ["Empty"]}, "as 'empty'.*ignore='Empty'"),
        ({"ignore": [1]}, "ignore=1"),
        ({"hold": -1}, "hold_seconds=-1"),
        ({"hold": float("nan")}, "hold_seconds=nan"),
        ({"heads": heads_of(kind="embedding"), "ignore": ()}, "embedding model"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(ValueError, match=words):
        found([], **arguments)


def test_the_payload_is_as_the_manual_shows_it():
    before = datetime.now(UTC).replace(microsecond=0)
    record = json.loads(json.dumps(payload(found(timed("aaaa", region="plate"))[0], "till")))
    shown = json.loads(blocks(ROOT / "docs" / "operations.md", "json")[0])
    assert {k: type(v) for k, v in record.items()} == {k: type(v) for k, v in shown.items()}
    assert (record["version"], record["top"][0].keys()) == (
        shown["version"],
        shown["top"][0].keys(),
    )
    assert before <= datetime.fromisoformat(record["time"]) <= datetime.now(UTC)
