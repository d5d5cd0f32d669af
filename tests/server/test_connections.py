"""Connections that misbehave, and shutting down."""

import contextlib
import signal
import socket
import threading

import pytest

from keras_janus.cloud import bodies, server, service
from keras_janus.demo.stand_ins import ServerProcess
from tests.server.support import (
    PATIENCE_SECONDS,
    Caller,
    eventually,
    head,
    message,
    metric,
    raw_socket,
    reply_on,
)


def test_slow_and_half_closed_connections_hold_up_nobody(gated, good, assert_right, monkeypatch):
    monkeypatch.setattr(bodies, "SILENCE_SECONDS", 3600)
    url, (body, headers) = gated(max_queue=1).url, good
    request = head(len(body), headers) + body
    with contextlib.ExitStack() as stack:
        cuts = [0, 20, len(request) - len(body), len(request) - 1] * 10
        slow = [stack.enter_context(raw_socket(url, request[:cut])) for cut in cuts]
        for cut in cuts:
            stack.enter_context(raw_socket(url, request[:cut])).shutdown(socket.SHUT_WR)
        assert_right(Caller(url).post(*good))
        for connection, cut in zip(slow[:4], cuts, strict=False):
            connection.sendall(request[cut:])
            assert_right(reply_on(connection))


def test_a_client_that_reads_no_replies_holds_up_nobody(url, good, assert_right):
    with raw_socket(url) as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.sendall(b"GET /janus/v1/info HTTP/1.1\r\nHost: localhost\r\n\r\n" * 500)
        assert_right(Caller(url).post(*good))


def test_slow_images_hold_up_no_packet(gated, good, photo, assert_right, monkeypatch):
    gate, decode = threading.Event(), service.input_pixels
    monkeypatch.setattr(service, "input_pixels", lambda *a: gate.wait(600) and decode(*a))
    url = gated().url
    try:
        images = [Caller(url).start(*message(photo.read_bytes(), "image")) for _ in range(6)]
        eventually(lambda: metric(url, "janus_queue_depth") == 6)
        assert_right(Caller(url).post(*good))
    finally:
        gate.set()
    assert {caller.reply().status for caller in images} == {200}


def test_a_stalled_body_gets_408(gated, monkeypatch):
    monkeypatch.setattr(bodies, "SILENCE_SECONDS", 0.05)
    with raw_socket(gated().url, head(100) + b"{") as connection:
        assert reply_on(connection).status == 408
        assert connection.recv(1) == b""


@pytest.mark.parametrize("sent", [b"", b"POST /v2/mod"])
def test_a_connection_with_no_request_is_closed(gated, monkeypatch, sent):
    monkeypatch.setattr(server, "IDLE_CONNECTION_SECONDS", 0.05)
    with contextlib.suppress(ConnectionError), raw_socket(gated().url, sent) as connection:
        assert connection.recv(1) == b""


def test_a_connection_that_waits_for_the_engine_is_not_idle(gated, good, assert_right, monkeypatch):
    monkeypatch.setattr(server, "IDLE_CONNECTION_SECONDS", 1)
    busy = gated()
    waiting = busy.occupy(good)
    with raw_socket(busy.url) as younger:
        assert younger.recv(1) == b""
    busy.engine.gate.set()
    assert_right(waiting.reply())


def test_large_uploads_share_an_allowance(gated, good, assert_right, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_UPLOADING_BYTES", 3 * 2**20)
    url, large = gated().url, bytes(2**21)

    def status():
        return Caller(url).post(large, {}, "/janus/v1/probe").status

    assert status() == 200
    # Small bodies are exempt, so these stay, and together they use up the allowance.
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(raw_socket(url, head(2**20) + bytes(2**20 - 1)))
        eventually(lambda: status() == 503)
        assert_right(Caller(url).post(*good))
    eventually(lambda: status() == 200)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains(tiny_bundle, good, assert_right, number):
    body, headers = good
    with ServerProcess(tiny_bundle, "--engine", "litert") as running:
        idle = raw_socket(running.url)
        in_hand = [raw_socket(running.url, head(len(body), headers) + body[:-1]) for _ in range(8)]
        eventually(lambda: metric(running.url, "janus_requests_total") == 8)
        running.process.send_signal(number)
        with idle:  # The server stops listening before it closes idle connections.
            assert idle.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            raw_socket(running.url)
        for connection in in_hand:
            with connection:
                connection.sendall(body[-1:])
                assert_right(reply_on(connection))
        assert running.process.wait(PATIENCE_SECONDS) == 0
    assert "Traceback" not in "".join(running.log)
