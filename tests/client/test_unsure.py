import json
import shutil

import numpy as np
import pytest
from scipy.special import softmax

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration, with_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.writing import updating
from keras_janus.core.plan import Calibration, Cascade, Level, Plan, Route
from keras_janus.core.quality import EXACT, Quality
from tests.server.support import altered_bundle


@pytest.fixture(scope="module")
def paths(photos):
    return sorted(photos.iterdir())


@pytest.fixture(scope="module")
def answers(tiny_model, paths):
    """Keras's logits at half the work and unpruned, and the first ones' margins."""
    images = tiny_model.preprocess(paths)
    first, whole = (
        np.asarray(kj.prune(tiny_model, cost=0.5)(images)),
        np.asarray(tiny_model(images)),
    )
    shares = np.sort(np.exp(first) / np.exp(first).sum(1, keepdims=True))
    return first, whole, shares[:, -1] - shares[:, -2]


@pytest.fixture(scope="module")
def bundle(tiny_model, tiny_bundle, answers, tmp_path_factory):
    """Its calibration says that 96% takes a second opinion on the less sure half of `paths`."""
    opened = BundleFolder.open(
        shutil.copytree(tiny_bundle, tmp_path_factory.mktemp("unsure") / "b")
    )
    schedule, before = kj.prune(tiny_model, cost=0.5).schedule, read_calibration(opened)
    level = Level(opened.manifest.model, schedule, Quality(0.9, 0.1, 1000, 0.88))
    whole, threshold = before.levels[0], float(np.median(answers[2]))
    cascades = tuple(
        Cascade(level, threshold, Plan(whole, route), 0.5, agreement, images=1000)
        for route, agreement in ((None, 0.99), (Route(0, "jpeg95", EXACT), 0.98))
    )
    with updating(opened) as (writer, manifest):
        calibration = Calibration((whole, level), before.routes, cascades)
        return writer.commit(with_calibration(writer, manifest, calibration)).folder


def test_only_unsure_frames_are_sent(bundle, server, paths, answers, caplog):
    first, whole, margins = answers
    with kj.Client(bundle, server.url, offload="unsure", codec="lzw") as client:
        results = [client.classify(path) for path in paths]
    unsure = margins < np.median(margins)
    assert [r.answered_by == "cloud" for r in results] == [r.bytes_sent > 0 for r in results]
    assert [r.bytes_sent > 0 for r in results] == unsure.tolist()
    expected = np.where(unsure[:, None], whole, first)
    assert (np.abs(whole - first).max(axis=1) > 1e-3).all()  # So each answer shows who gave it.
    np.testing.assert_allclose([r.logits for r in results], expected, atol=1e-4)
    assert [r.expected_agreement for r in results] == np.where(unsure, 1.0, 0.9).tolist()
    last = np.diff(np.sort(softmax(expected, axis=1))[:, -2:])[:, 0]
    assert [r.sure for r in results] == (last >= np.median(margins)).tolist()
    assert 0 < sum(r.sure for r in results) < len(results)
    assert not caplog.text


def test_alone_they_get_a_second_pass_if_there_is_time(bundle, paths, answers):
    first, whole, margins = answers
    unsure = margins < np.median(margins)
    with kj.Client(bundle, offload="unsure", cost=0.5) as client:
        results = [client.classify(path) for path in paths]
        hurried = [client.classify(path, deadline_ms=1e-3) for path in paths]
    expected = np.where(unsure[:, None], whole, first)
    assert (np.abs(whole - first).max(axis=1) > 1e-3).all()  # So each answer shows who gave it.
    np.testing.assert_allclose([r.logits for r in results], expected, atol=1e-4)
    assert ["second_pass" in r.stages_ms for r in results] == unsure.tolist()
    np.testing.assert_allclose([r.logits for r in hurried], first, atol=1e-4)
    assert [r.sure for r in hurried] == (~unsure).tolist()


def test_without_images_tokens_are_sent(bundle, server, paths):
    with kj.Client(bundle, server.url, offload="unsure", allow_images=False) as client:
        assert {client.classify(path).plan.point for path in paths} == {1, 5}


def test_what_cannot_be_promised_is_said(bundle, tiny_bundle, tmp_path, caplog):
    kj.Client(bundle, offload="unsure", min_agreement=0.999).close()
    assert "0.999 cannot be reached" in caplog.text
    kj.Client(tiny_bundle, offload="unsure").close()
    assert "not calibrated" in caplog.text
    vectors = altered_bundle(tiny_bundle, tmp_path / "vectors", output_kind="embedding")
    with pytest.raises(ValueError, match="embedding model"):
        kj.Client(vectors, offload="unsure")


def test_the_command(cli, bundle, server, photos, answers):
    done = cli("classify", bundle, photos, "--server", server.url, "--offload", "unsure", "--json")
    rows, margins = list(map(json.loads, done.stdout.splitlines())), answers[2]
    sent = [row["codec"] == "jpeg95" for row in rows]
    assert sent == (margins < np.median(margins)).tolist()


def test_a_close_call_of_the_whole_model_is_not_sure(tiny_bundle, paths, answers):
    gaps = np.diff(np.sort(softmax(answers[1], axis=1))[:, -2:])[:, 0]
    with kj.Client(tiny_bundle, offload="unsure", cost=1) as client:
        results = [client.classify(path) for path in paths]
    assert [r.sure for r in results] == (gaps >= 0.3).tolist()
    assert not all(r.sure for r in results)
    assert not any("second_pass" in r.stages_ms for r in results)
