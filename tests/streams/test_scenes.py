"""Skipping still scenes, and smoothing."""

import numpy as np
import pytest
from PIL import Image

from keras_janus.core.task import TASKS
from tests.streams.scenes import CHANGES, filmed, pair
from tests.streams.support import values, watched
from tests.video.films import numbered

SHAPE = (224, 224, 3)


@pytest.fixture(scope="module")
def scene():
    """Shapes with sharp edges."""
    blocks = np.random.default_rng(0).integers(40, 200, (9, 9, 3), np.uint8)
    return Image.fromarray(blocks).resize((400, 400), Image.Resampling.NEAREST).rotate(20)


def computed(frames, **options):
    results = watched(frames, **{"shape": SHAPE, "skip_unchanged": True} | options)
    return [index for index, result in enumerate(results) if not result.reused]


@pytest.mark.parametrize("name", CHANGES)
def test_what_counts_as_a_change(scene, name):
    settings, changed = CHANGES[name]
    assert computed(pair(scene, settings, np.random.default_rng(1))) == [0, 1][: 1 + changed]


def test_a_still_scene_is_refreshed_every_five_seconds(scene):
    rng = np.random.default_rng(2)
    assert computed([filmed(scene, noise=8, rng=rng) for _ in range(25)], fps=2) == [0, 10, 20]


def test_a_blank_wall_in_noise_is_still():
    wall, rng = Image.new("RGB", (300, 300), "grey"), np.random.default_rng(3)
    assert computed([filmed(wall, noise=12, rng=rng) for _ in range(20)], fps=30) == [0]


@pytest.mark.parametrize(("key", "start", "step"), [("light", 1, -0.01), ("pan", 0, 0.05)])
def test_slow_changes_add_up(scene, key, start, step):
    rng = np.random.default_rng(4)
    frames = [filmed(scene, **{key: start + step * i}, rng=rng) for i in range(30)]
    assert 1 < len(computed(frames, fps=30)) < 10


def test_a_clip_changes_if_any_frame_does():
    frames = [numbered(0)] * 6 + [numbered(255)] + [numbered(0)] * 6
    assert computed(frames, shape=(4, 32, 48, 3), fps=7.5) == [0, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(("lead", "expected"), [(0.1, [0, 2, 3]), (3, [0, 2])])
def test_a_narrow_new_label_is_computed_once_more(scene, lead, expected):
    rng = np.random.default_rng(6)
    frames = [filmed(scene, pan=pan, rng=rng) for pan in (0, 0, 9, 9, 9, 9)]
    answers = iter([[0.1, 0], [0, lead], [0.1, 0]])
    assert computed(frames, read=lambda _: next(answers), fps=30) == expected


def test_a_reused_result_costs_nothing_and_is_its_own():
    stream = watched([numbered(4095)] * 2, skip_unchanged=True, fps=4)
    first = next(stream)
    first.logits[:] = 0
    (second,) = stream
    assert values([second]) == [255]
    assert (second.seconds, second.bytes_sent, first.bytes_sent) == (0.25, 0, 100)
    assert list(second.stages_ms) == ["preprocess"]
    assert (first.cost, second.cost) == (1, 0)


@pytest.mark.parametrize("kind", ["softmax", "sigmoid", "embedding"])
def test_smoothing_is_a_mean_weighted_by_age(kind):
    rng = np.random.default_rng(5)
    logits, times = 4 * rng.standard_normal((12, 3)), rng.uniform(0, 0.5, 12).cumsum()
    answers = iter(logits)
    frames = [(seconds, numbered(0)) for seconds in times]
    results = watched(frames, lambda _: next(answers), kind=kind, smooth_seconds=0.7)

    def shown(outputs):
        return outputs if kind == "embedding" else TASKS[kind].scores(outputs)

    for count, result in enumerate(results, 1):
        weights = np.exp((times[:count] - times[count - 1]) / 0.7)
        expected = np.average(shown(logits[:count]), axis=0, weights=weights)
        np.testing.assert_allclose(shown(result.logits), expected)
    assert count == 12


def test_smoothing_outvotes_one_extreme_frame_and_follows_a_lasting_change():
    answers = iter([[2, 0]] * 10 + [[0, 900]] + [[2, 0]] * 4 + [[0, 2]] * 10)
    results = watched([numbered(0)] * 25, lambda _: next(answers), fps=10, smooth_seconds=0.5)
    labels = [result.index for result in results]
    assert labels[:15] == [0] * 15
    assert labels[20:] == [1] * 5
