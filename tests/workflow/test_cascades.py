import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bs4 import BeautifulSoup
from scipy.special import softmax

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cloud.server import ServerProcess
from keras_janus.edge.options import CascadeTable
from keras_janus.models.variants import resized
from keras_janus.runtime.engine import NamedStages
from tests.workflow.support import colour_logits, colour_network

MEAN_COST = 0.2


@pytest.fixture(scope="module")
def cascade(cascading):
    return CascadeTable(read_calibration(BundleFolder.open(cascading))).by_cost(MEAN_COST)


@pytest.fixture(scope="module")
def by_hand(cascade, tuned, colours):
    """Every photo, its first, second and unpruned logits, and whether it is unsure."""
    paths, network = sorted(colours.glob("*/*")), cascade.second.level.network
    first = np.array(list(map(colour_logits, paths)))
    model = resized(tuned, network.image_shape[:2], sharpen=True) if network.name else tuned
    pixels = np.array([tuned.preprocessing.pixels(path) for path in paths])
    inputs = tuned.preprocessing.normalize_at(pixels, network.image_shape[:2])
    second = np.asarray(kj.prune(model, schedule=cascade.second.schedule)(inputs))
    unsure = np.diff(np.sort(softmax(first, axis=1))[:, -2:])[:, 0] < cascade.threshold
    assert 0 < unsure.sum() < len(paths)
    return paths, first, second, np.asarray(tuned(tuned.preprocess(paths))), unsure


def test_it_is_the_best_within_the_mean_cost(cascading, cascade):
    stored = read_calibration(BundleFolder.open(cascading))
    assert cascade.first.network.name == "colours"
    assert cascade.first.cost + cascade.share * cascade.second.cost <= MEAN_COST
    assert cascade.agreement > cascade.first.quality.agreement
    found = [CascadeTable(stored).by_cost(cost).agreement for cost in (0.001, 0.05, 0.2, 0.5, 1)]
    assert found == sorted(found)
    assert (found[0], found[-1]) == (cascade.first.quality.agreement, 1)
    assert CascadeTable(stored).by_cost(1, 0.1).first == cascade.first


def test_the_device_gives_the_second_opinion(cascading, cascade, by_hand, caplog):
    paths, first, second, _, unsure = by_hand
    with kj.Client(cascading, mean_cost=MEAN_COST) as client:
        results = [client.classify(path) for path in paths]
        hurried = [client.classify(path, deadline_ms=1e-3) for path in paths]
    expected = np.where(unsure[:, None], second, first)
    np.testing.assert_allclose([x.logits for x in results], expected, atol=1e-3)
    assert ["second_pass" in x.stages_ms for x in results] == unsure.tolist()
    costs = cascade.first.cost + unsure * cascade.second.cost
    np.testing.assert_allclose([x.cost for x in results], costs)
    np.testing.assert_allclose([x.logits for x in hurried], first, atol=1e-4)
    assert [x.sure for x in hurried] == (~unsure).tolist()
    assert not caplog.text


def test_the_mean_cost_holds_on_hard_photos_in_any_number_of_threads(cascading, cascade, by_hand):
    paths, first, _, _, unsure = by_hand
    mean_cost = cascade.mean_cost + 1e-6
    order = np.random.default_rng(0).choice(
        len(paths), 600, p=(weights := 1 + 30 * unsure) / weights.sum()
    )
    assert cascade.first.cost + unsure[order].mean() * cascade.second.cost > 1.25 * mean_cost
    hard = [paths[index] for index in order]
    with kj.Client(cascading, mean_cost=mean_cost, threads=1) as client:
        single = list(map(client.classify, hard))
    with kj.Client(cascading, mean_cost=mean_cost, threads=3) as client:
        many = list(client.classify_many(hard))
    again = np.array(["second_pass" in x.stages_ms for x in single])
    spent = cascade.first.cost + again.mean() * cascade.second.cost
    assert spent == pytest.approx(mean_cost, rel=0.05)
    assert np.mean([x.cost for x in single]) == pytest.approx(spent)
    assert [x.cost for x in many] == [x.cost for x in single]
    for place in np.flatnonzero(unsure[order] & ~again):
        assert single[place].sure is False
        np.testing.assert_allclose(single[place].logits, first[order[place]], atol=1e-4)


def test_or_the_server_does(cascading, plain, by_hand):
    paths, first, _, whole, unsure = by_hand
    with (
        ServerProcess(plain, "--engine", "litert") as server,
        kj.Client(cascading, server.url, mean_cost=MEAN_COST, codec="lzw") as client,
    ):
        results = [client.classify(path) for path in paths]
    assert [x.answered_by == "cloud" for x in results] == unsure.tolist()
    expected = np.where(unsure[:, None], whole, first)
    np.testing.assert_allclose([x.logits for x in results], expected, atol=1e-3)


def test_evaluate_runs_it(cascading, cascade, by_hand, colours, cli, tmp_path):
    paths, first, second, whole, unsure = by_hand
    flags = "--mean-cost", MEAN_COST, "--mean-cost", 0.05, "--report", tmp_path / "page.html"
    printed = cli("evaluate", os.fspath(cascading), "--images", colours, "--json", *flags).stdout
    row, _ = map(json.loads, printed.splitlines())
    answers = np.where(unsure, second.argmax(1), first.argmax(1))
    truths = [["blue", "green", "red"].index(path.parent.name) for path in paths]
    assert (row["top1"], row["agreement"]) == (
        (answers == truths).mean(),
        (answers == whole.argmax(1)).mean(),
    )
    assert row["second_share"] == unsure.mean()
    assert row["cost"] == pytest.approx(cascade.first.cost + unsure.mean() * cascade.second.cost)
    assert 0 < row["ms"] < row["mean_ms"]
    assert (
        "Second passes" in BeautifulSoup((tmp_path / "page.html").read_bytes(), "html.parser").text
    )


def test_uncalibrated_there_is_a_stated_default(bundle, paths, caplog):
    with pytest.raises(ValueError, match=r"cheapest level costs.*mean_cost=0\.1"):
        kj.Client(bundle, mean_cost=0.1)
    bundle.add(colour_network(), labels=["red", "green", "blue"], preprocessing="unit")
    with kj.Client(bundle, mean_cost=0.1) as client:
        results = [client.classify(path) for path in paths]
    assert "margin of 0.3, and no agreement" in caplog.text
    gaps = np.diff(np.sort(softmax(list(map(colour_logits, paths)), axis=1))[:, -2:])[:, 0]
    assert [x.plan.variant == "colours" for x in results] == (gaps >= 0.3).tolist()


def test_an_impossible_deadline_gets_the_small_networks_answer(cascading, paths):
    for rules, small in (({}, True), ({"cost": 0.7}, True), ({"policy": "janus"}, False)):
        with kj.Client(cascading, deadline_ms=1e-3, **rules) as client:
            result = client.classify(paths[0])
        assert np.allclose(result.logits, colour_logits(paths[0]), atol=1e-4) == small
        assert ((result.fallback or result.plan).variant == "colours") == small


def test_a_stream_cascades_too(cascading, by_hand):
    paths, first, second, _, unsure = by_hand
    with kj.Client(cascading, mean_cost=MEAN_COST) as client:
        logits = [x.logits for x in client.stream(paths, skip_unchanged=True)]
    np.testing.assert_allclose(logits, np.where(unsure[:, None], second, first), atol=1e-3)


def test_an_untried_network_does_not_displace_a_measured_cascade(
    cascading, paths, tmp_path, caplog
):
    bundle = cascading.export(tmp_path / "bundle")
    bundle.add(colour_network("untried"), labels=["red", "green", "blue"], preprocessing="unit")
    with kj.Client(bundle, mean_cost=MEAN_COST) as client:
        variants = {client.classify(path).plan.variant for path in paths}
    assert "colours" in variants
    assert "untried" not in variants
    assert "No cascade starts with untried" in caplog.text


def test_a_sure_frame_does_not_wait_for_another_threads_model(cascading, paths, monkeypatch):
    inside, done, head = threading.Event(), threading.Event(), NamedStages.head

    def held_up(*arguments):
        inside.set()
        assert done.wait(30)
        return head(*arguments)

    with kj.Client(cascading) as client, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(NamedStages, "head", held_up)
        slow = pool.submit(client.classify, paths[0])
        assert inside.wait(30)
        hurried = client.classify(paths[0], deadline_ms=1e-3)
        done.set()
        assert (hurried.fallback or hurried.plan).variant == "colours"
        assert slow.result().plan.variant is None
