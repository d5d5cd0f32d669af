"""Overload, deadlines, cancellation, batching and metrics, with the engine held at a gate."""

import asyncio
import gc
import threading
import time
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from keras_janus.cloud import inputs
from keras_janus.cloud.service import Service, next_batch
from keras_janus.core.geometry import Activations
from tests.server.support import Caller, eventually, message, metric, tensors


def test_a_full_queue_answers_503_at_once_and_recovers(gated, good, assert_right):
    server = gated(max_queue=3)
    admitted = [server.occupy(good), server.enqueue(good), server.enqueue(good)]
    extra = Caller(server.url)
    reply = extra.post(*good)
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert "queue is full" in reply.json["error"]
    assert extra.get("/v2/health/ready").status == 200
    assert extra.post(b"", {}, "/janus/v1/probe").json["queue_ms"] > 0
    server.engine.gate.set()
    for caller in admitted:
        assert_right(caller.reply())
    assert_right(extra.post(*good))
    eventually(lambda: extra.get("/janus/v1/info").json["queue_ms"] == 0)


def test_expired_work_never_reaches_the_engine(gated, packet, good, assert_right):
    server = gated()
    first = server.occupy(good)
    hurried = server.enqueue(message(packet, timeout=1000))
    patient = server.enqueue(message(packet, timeout=600_000_000))
    time.sleep(0.002)
    server.engine.gate.set()
    reply = hurried.reply()
    assert (reply.status, "deadline" in reply.json["error"]) == (504, True)
    assert_right(first.reply())
    assert_right(patient.reply())
    assert server.engine.batches == [1, 1]


def test_cancelled_work_is_dropped_and_frees_its_place(gated, good, assert_right):
    server = gated(max_queue=2)
    first = server.occupy(good)
    server.enqueue(good).close()
    eventually(lambda: metric(server.url, "janus_errors_total", status="499") == 1)
    eventually(lambda: metric(server.url, "janus_queue_depth") == 1)
    last = server.enqueue(good)
    first.close()  # This one is on the engine already.
    server.engine.gate.set()
    assert_right(last.reply())
    assert server.engine.batches == [1, 1]
    eventually(lambda: metric(server.url, "janus_queue_depth") == 0)


def test_frames_of_one_shape_share_a_batch_and_get_their_own_logits(gated, good, cut_frames):
    server = gated(max_batch=4)
    first = server.occupy(good)
    frames = [cut_frames[point][i] for i, point in enumerate([2, 1, 2, 2, 1, 2, 2])]
    callers = [server.enqueue(message(packet)) for packet, _ in frames]
    server.engine.gate.set()
    for caller, (_, logits) in zip(callers, frames, strict=True):
        np.testing.assert_allclose(caller.reply().logits, logits, atol=1e-4)
    assert first.reply().status == 200
    assert server.engine.batches == [1, 4, 2, 1]
    assert metric(server.url, "janus_batch_size_sum") == 8
    assert metric(server.url, "janus_batch_size_count") == 4


def test_each_frame_of_a_batch_takes_a_place_until_its_client_leaves(gated, good):
    server = gated(max_queue=4)
    first = server.occupy(good)
    batch = server.enqueue(tensors(pixels=np.zeros((6, 48, 48, 3), np.uint8)))
    assert metric(server.url, "janus_queue_depth") == 7
    assert Caller(server.url).post(*good).status == 503
    batch.close()
    eventually(lambda: metric(server.url, "janus_queue_depth") == 1)
    server.engine.gate.set()
    assert first.reply().status == 200
    assert server.engine.batches == [1]


def test_workers_run_side_by_side(gated, good, assert_right):
    server = gated(workers=2)
    callers = [server.occupy(good), server.occupy(good), server.enqueue(good)]
    assert server.engine.batches == [1, 1]
    server.engine.gate.set()
    for caller in callers:
        assert_right(caller.reply())


def test_a_free_worker_means_no_wait(gated, good):
    server = gated(workers=2)
    caller = server.occupy(good)
    assert metric(server.url, "janus_queue_seconds") == 0
    server.engine.gate.set()
    assert caller.reply().status == 200


def test_a_model_with_more_workers_does_not_starve_another():
    started, state = [], Activations(0, np.zeros(1))

    def engines(name, workers):
        def finish(states, schedule):
            started.append(name)
            time.sleep(0.002 * len(started))
            return states

        manifest = SimpleNamespace(model_hash=name)
        known = {"workers": workers, "batches": False, "manifest": manifest}
        return Mock(**known, finish=finish, predicted_ms=lambda *_: 1.0)

    async def run():
        service, two, one = Service(max_queue=20, max_batch=1), engines("two", 2), engines("one", 1)
        requests = []
        for model in [two, two, one, *[two] * 8]:
            work = service.finish(model, [lambda: (state, None)], False, 0)
            requests.append(asyncio.create_task(work))
            await asyncio.sleep(0.0005)
        await asyncio.gather(*requests)

    asyncio.run(run())
    assert started.index("one") < 6


def test_a_worker_leaves_no_frames_for_one_that_is_busy(gated, good):
    server = gated(workers=2, max_batch=8)
    callers = [server.occupy(good), server.occupy(good), *(server.enqueue(good) for _ in range(6))]
    server.engine.gate.set()
    assert {caller.reply().status for caller in callers} == {200}
    assert server.engine.batches == [1, 1, 6]


def test_a_frame_that_waits_to_be_decoded_is_freed_when_its_client_leaves(gated, monkeypatch):
    gate, frames, picture = threading.Event(), weakref.WeakSet(), inputs._picture

    def watched(call, manifest):
        decoders, slow = inputs.frames_of(call, manifest)
        frames.update(decoders)
        return decoders, slow

    monkeypatch.setattr(inputs, "_picture", lambda *a: gate.wait(600) and picture(*a))
    monkeypatch.setattr("keras_janus.cloud.server.frames_of", watched)
    url = gated().url
    gc.disable()
    try:
        caller = Caller(url).start(*tensors(pixels=np.zeros((6, 8, 8, 3), np.uint8)))
        eventually(lambda: len(frames) == 6 == metric(url, "janus_queue_depth"))
        caller.close()
        eventually(lambda: len(frames) <= 2, 10)  # The two threads have one each.
    finally:
        gc.enable()
        gate.set()


def test_metrics_count_what_happened(gated, good):
    server = gated(max_queue=2)
    url = server.url
    assert Caller(url).post(*message(b"hello")).status == 400
    admitted = [server.occupy(good), server.enqueue(good)]
    assert [Caller(url).post(*good).status for _ in range(2)] == [503, 503]
    assert metric(url, "janus_queue_depth") == 2
    assert metric(url, "janus_queue_seconds") > 0
    server.engine.gate.set()
    told_ms = [caller.reply().json["parameters"]["server_ms"] for caller in admitted]
    assert metric(url, "janus_requests_total") == 5
    assert [metric(url, "janus_errors_total", status=s) for s in ("400", "503")] == [1, 2]
    assert metric(url, "janus_latency_seconds_count") == 2
    assert metric(url, "janus_latency_seconds_sum") == pytest.approx(sum(told_ms) / 1e3)


@pytest.mark.parametrize(
    ("waiting", "cost_ms", "expected"),
    [
        pytest.param("a99 a99 a99 a99 a99", 10, [0, 1, 2, 3], id="up to the limit"),
        pytest.param("a25 a99 a99", 10, [0, 1], id="the first stays in time"),
        pytest.param("a25 a99 a99", 20, [0], id="on a slow day"),
        pytest.param(
            "a99 a99 a25 a99", 10, [0, 1], id="one that cannot join is not delayed further"
        ),
        pytest.param("a99 b35 a99 a99", 10, [0, 2], id="an overtaken frame stays in time"),
        pytest.param("a5 b99 a99", 10, [1], id="a hopeless frame gives way"),
        pytest.param("a5 a6", 10, [0], id="but runs if nothing else waits"),
        pytest.param("", 10, [], id="nothing waits"),
    ],
)
def test_batches_keep_deadlines(waiting, cost_ms, expected):
    """Each frame is a shape and a deadline."""
    jobs = [
        SimpleNamespace(index=i, shape=word[0], expires_ms=int(word[1:]), predicted_ms=cost_ms)
        for i, word in enumerate(waiting.split())
    ]
    assert [job.index for job in next_batch(jobs, 0, limit=4)] == expected
