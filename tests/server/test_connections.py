"""Connections that misbehave, and shutting down."""

import contextlib
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
import weakref

import pytest

from keras_janus.cloud import inputs, limits
from keras_janus.cloud.server import ServerProcess
from tests.server.support import (
    PATIENCE_SECONDS,
    Caller,
    certificate,
    eventually,
    head,
    message,
    metric,
    raw_socket,
    reply_on,
)


def test_slow_and_half_closed_connections_hold_up_nobody(gated, good, assert_right, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 3600)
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
    gate, decode = threading.Event(), inputs.input_pixels
    monkeypatch.setattr(inputs, "input_pixels", lambda *a: gate.wait(600) and decode(*a))
    url = gated().url
    try:
        images = [Caller(url).start(*message(photo.read_bytes(), "image")) for _ in range(6)]
        eventually(lambda: metric(url, "janus_queue_depth") == 6)
        assert_right(Caller(url).post(*good))
    finally:
        gate.set()
    assert {caller.reply().status for caller in images} == {200}


def test_a_stalled_body_gets_408(gated, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.05)
    with raw_socket(gated().url, head(100) + b"{") as connection:
        assert reply_on(connection).status == 408
        assert connection.recv(1) == b""


@pytest.mark.parametrize("sent", [b"", b"POST /v2/mod"])
def test_a_connection_with_no_request_is_closed(gated, monkeypatch, sent):
    monkeypatch.setattr(limits, "IDLE_SECONDS", 0.05)
    with contextlib.suppress(ConnectionError), raw_socket(gated().url, sent) as connection:
        assert connection.recv(1) == b""


def test_a_connection_that_waits_for_the_engine_is_not_idle(gated, good, assert_right, monkeypatch):
    monkeypatch.setattr(limits, "IDLE_SECONDS", 0.5)
    busy = gated()
    waiting = busy.occupy(good)
    with raw_socket(busy.url) as younger:
        assert younger.recv(1) == b""
    busy.engine.gate.set()
    assert_right(waiting.reply())


def test_the_longest_idle_connection_gives_way(gated, good, assert_right, monkeypatch, caplog):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 4)
    server = gated()
    waiting = server.occupy(good)
    oldest, older, newer = callers = [Caller(server.url) for _ in range(3)]
    for caller in (*callers, oldest):
        assert caller.get("/v2").status == 200
    with raw_socket(server.url), raw_socket(server.url):
        assert (older.sock.recv(1), newer.sock.recv(1)) == (b"", b"")
        server.engine.gate.set()
        assert_right(waiting.reply())
        assert_right(oldest.post(*good))
    assert caplog.text.count("closing the longest idle") == 1


def test_a_stalled_tls_handshake_counts_as_idle(gated, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 1)
    chain, key = certificate(tmp_path)
    url, trusting = gated(tls_cert=chain, tls_key=key).url, ssl.create_default_context(cafile=chain)
    with raw_socket(url) as stalled, raw_socket(url) as plain:
        stalled.settimeout(30)  # asyncio gives up on a handshake by itself after a minute.
        assert stalled.recv(1) == b""
        with trusting.wrap_socket(plain, server_hostname="127.0.0.1") as secure:
            secure.sendall(b"GET /v2 HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert reply_on(secure).status == 200


def test_more_connections_than_descriptors_block_nobody(tiny_bundle, good, assert_right):
    command = [sys.executable, "-m", "keras_janus", "serve", tiny_bundle, "--engine", "litert"]
    limited = ["sh", "-c", 'ulimit -n 200 && exec "$@" --port 0', "sh", *command]
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(limited, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        url = next(filter(None, (re.search(r"^Serving .* at (.*)", x) for x in process.stderr)))[1]
        process.send_signal(signal.SIGSTOP)  # So that they all come in one burst.
        for index in range(500):
            stack.enter_context(raw_socket(url, [b"", b"POST /v2", b"?\r\n\r\n"][index % 3]))
        process.send_signal(signal.SIGCONT)
        assert_right(Caller(url).post(*good))
        process.terminate()
        (logged,) = process.stderr
    assert "closing the longest idle" in logged


def test_files_take_turns_within_the_decoding_memory(gated, photo, monkeypatch):
    needs, running, together, gate = iter([60, 60, 101]), [], [], threading.Event()
    decode = inputs.input_pixels

    def watched(*arguments):
        running.append(None)
        together.append(len(running))
        gate.wait(PATIENCE_SECONDS)
        running.pop()
        return decode(*arguments)

    monkeypatch.setattr(limits, "MAX_DECODING_BYTES", 100 * 2**20)
    monkeypatch.setattr(inputs, "decoding_bytes", lambda *_: next(needs) * 2**20)
    monkeypatch.setattr(inputs, "input_pixels", watched)
    url, request = gated().url, message(photo.read_bytes(), "image")
    callers = [Caller(url).start(*request) for _ in range(2)]
    eventually(lambda: metric(url, "janus_queue_depth") == 2 and needs.__length_hint__() == 1)
    gate.set()
    assert [caller.reply().status for caller in callers] == [200, 200]
    assert together == [1, 1]
    refused = Caller(url).post(*request)
    assert (refused.status, "101 MiB of memory" in refused.json["error"]) == (413, True)


def test_a_failed_decoding_frees_its_picture_at_once():
    pictures = weakref.WeakSet()

    def decode():
        picture = threading.Event()  # Any object will do.
        pictures.add(picture)
        raise OSError("truncated")

    def load():
        try:
            decode()
        except OSError as error:
            raise ValueError("unreadable") from error

    with pytest.raises(ValueError, match="unreadable") as kept, limits.decoding_memory.reserve(1):
        load()
    assert kept.value.__cause__ is not None
    assert not pictures


def test_a_queued_body_still_counts_against_the_allowance(gated, good, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", len(good[0]) + 10)
    server = gated()
    held = [server.occupy(good), server.enqueue(good)]
    assert Caller(server.url).post(*good).status == 503
    server.engine.gate.set()
    assert [caller.reply().status for caller in held] == [200, 200]
    assert Caller(server.url).post(*good).status == 200


def test_large_uploads_share_an_allowance(gated, good, assert_right, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 3 * 2**20)
    url, large = gated().url, bytes(2**21)

    def status():
        return Caller(url).post(large, {}, "/janus/v1/probe").status

    assert status() == 200
    # Small bodies get twice as much, so these stay, and together they use up the allowance.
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
