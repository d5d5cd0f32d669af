"""`Client.classify_many`."""

import gc
import itertools
import shutil
import threading

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.edge import batch
from keras_janus.runtime.engine import Engine
from tests.server.support import altered_bundle
from tests.workflow.support import RELEASED


@pytest.fixture(scope="module")
def paths(photos):
    return sorted(photos.iterdir())


@pytest.fixture(scope="module")
def expected(tiny_model, paths):
    return np.asarray(tiny_model(tiny_model.preprocess(paths)))


@pytest.fixture
def client(tiny_bundle):
    with kj.Client(tiny_bundle, threads=3) as client:
        yield client


def workers():
    return [x for x in threading.enumerate() if x.name.startswith("keras-janus-worker")]


def logits(results):
    return np.array([result.logits for result in results])


@pytest.mark.parametrize("threads", [1, 3])
def test_answers_are_in_order_and_a_bad_file_yields_its_error(
    tiny_bundle, paths, expected, threads, tmp_path
):
    (cut := tmp_path / "cut.png").write_bytes(paths[0].read_bytes()[:200])
    given = [tmp_path / "gone.png", *paths * 9, cut, None, paths[0].read_bytes()]
    with kj.Client(tiny_bundle, threads=threads) as client:
        gone, *results, damaged, nothing, last = client.classify_many(iter(given))
        assert list(client.classify_many([])) == []
    np.testing.assert_allclose(logits([*results, last]), [*[*expected] * 9, expected[0]], atol=1e-4)
    assert all(isinstance(error, ValueError) for error in (gone, damaged, nothing))
    assert "gone.png: No such file" in str(gone)
    assert "cut.png" in str(damaged)
    assert damaged.__traceback__ is damaged.__cause__.__traceback__ is None


def test_each_worker_runs_an_engine_of_its_own_at_the_same_time(client, paths, monkeypatch):
    together, engines, run = threading.Barrier(3, timeout=60), set(), Engine.run

    def meeting(engine, *arguments, **options):
        engines.add(engine)
        together.wait()
        return run(engine, *arguments, **options)

    monkeypatch.setattr(batch, "warm_up", lambda *_: None)
    monkeypatch.setattr(Engine, "run", meeting)
    assert len(list(client.classify_many(paths[:6]))) == 6
    assert len(engines) == 3


def test_a_region_is_cropped_and_stretched(client, tiny_model, paths):
    crops = [Image.open(path).crop((24, 0, 96, 32)) for path in paths]
    results = client.classify_many(paths, region=(0.25, 0, 1, 0.5))
    np.testing.assert_allclose(logits(results), tiny_model(tiny_model.preprocess(crops)), atol=1e-4)


def test_a_buffer_may_be_filled_again(client, paths, expected):
    def frames():
        buffer = np.zeros((64, 96, 3), np.uint8)
        for path in paths:
            buffer[:] = Image.open(path)
            yield buffer

    np.testing.assert_allclose(logits(client.classify_many(frames())), expected, atol=1e-4)


def test_an_endless_iterable_is_read_lazily_and_leaving_frees_the_workers(client, photo):
    taken, engines = itertools.count(), lambda: sum(type(x) is Engine for x in gc.get_objects())
    before = engines()
    for number, _ in enumerate(client.classify_many(photo for _ in taken)):
        assert workers()
        if number == 5:
            break
    assert next(taken) <= 6 + 3 * 32
    assert not workers()
    assert engines() <= before
    assert client.classify(photo).label


def test_closing_the_client_frees_the_workers_and_does_not_pass_for_the_end(client, paths):
    begun, waiting = client.classify_many(paths), client.classify_many(paths)
    next(begun)
    client.close()
    assert not workers()
    for results in (begun, waiting):
        with pytest.raises(ValueError, match="This client is closed"):
            next(results)


def test_the_iterables_own_error_comes_after_the_answers_before_it(client, paths):
    def failing():
        yield from paths[:3]
        raise KeyError("mine")

    results = client.classify_many(failing())
    assert all(isinstance(next(results), kj.Result) for _ in range(3))
    with pytest.raises(KeyError, match="mine"):
        next(results)
    assert not workers()


def test_wrong_arguments_raise_at_once(client, photo):
    for one in (photo, str(photo), 3):
        with pytest.raises(ValueError, match="Received: paths="):
            client.classify_many(one)
    with pytest.raises(ValueError, match="Received: region="):
        client.classify_many([photo], region=(0, 0, 2, 1))


def test_the_cascade_decides_as_it_does_for_one_frame(paths, tmp_path):
    bundle = shutil.copytree(RELEASED / "bundle", tmp_path / "bundle")
    with kj.Client(bundle, offload="unsure", cost=0.3, threads=2, runtime="litert") as client:
        many, single = list(client.classify_many(paths)), list(map(client.classify, paths))
    assert len({result.plan for result in many}) == 2
    assert [(x.plan, x.sure) for x in many] == [(x.plan, x.sure) for x in single]
    np.testing.assert_allclose(logits(many), logits(single), atol=1e-4)


def test_a_server_answers(tiny_bundle, server, paths, expected):
    with kj.Client(tiny_bundle, server.url, point=2, codec="float32", threads=2) as client:
        results = list(client.classify_many(paths))
    assert "cloud" in {result.answered_by for result in results}
    assert all(result.bytes_sent for result in results[:1])
    np.testing.assert_allclose(logits(results), expected, atol=1e-4)


def test_lessons_hold_and_a_later_one_waits_for_the_next_call(tiny_bundle, paths, tmp_path):
    bundle = altered_bundle(tiny_bundle, tmp_path / "vectors", output_kind="embedding")
    with kj.Client(bundle, threads=2) as client:
        client.teach(paths[0], "first")
        client.teach(paths[1], "second")
        results = client.classify_many(paths[:3] * 50)
        before = [next(results)]
        client.teach(paths[2], "third")
        before += results
        after = list(client.classify_many(paths[:3]))
    assert [result.label for result in after] == ["first", "second", "third"]
    assert {result.label for result in before} == {"first", "second"}
    assert len({result.model for result in before} - {after[0].model}) == 1
