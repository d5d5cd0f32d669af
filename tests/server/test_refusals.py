"""Bad requests get a 4xx that names the cause, and the same connection then gets a good answer."""

import functools
import io
import json
import struct
import zlib

import ncompress
import numpy as np
import pytest
import zstandard
from PIL import Image

import keras_janus as kj
from tests.server.support import INFER, LENGTH, Caller, head, message, raw_socket, reply_on

# Offsets in the packet: version, model hash, codec, point, and the first merge count.
VERSION, MODEL, CODEC, POINT, MERGES = 4, 6, 30, 42, 50
PAYLOAD = MERGES + 2 * (2 * 4 + 30)  # Four blocks, and 30 tokens at the cut.
ENTRY = {"name": "packet", "datatype": "BYTES", "shape": [1], "data": ["AAAA"]}


def sealed(body):
    return message(body + struct.pack("<I", zlib.crc32(body)))


def patched(packet, offset, data):
    return sealed(packet[:offset] + data + packet[offset + len(data) : -4])


def recoded(packet, codec, payload):
    return sealed(packet[:CODEC] + codec.ljust(12, b"\0") + packet[POINT:PAYLOAD] + payload)


def plain(entry=None, **header):
    return json.dumps({"inputs": [ENTRY | (entry or {})], **header}), {}


def unprefixed(packet):
    body, headers = message(packet)
    return body[: -len(packet) - 4] + packet + bytes(4), headers


@functools.cache
def huge_png():
    buffer = io.BytesIO()
    Image.new("1", (8000, 8000)).save(buffer, "PNG")
    return buffer.getvalue()


CASES = {
    "another model": (409, "model hash", lambda p: patched(p, MODEL, bytes(16))),
    "unknown version": (400, "version 99", lambda p: patched(p, VERSION, b"\x63\0")),
    "flipped bit": (400, "checksum", lambda p: message(p[:99] + bytes([p[99] ^ 1]) + p[100:])),
    "truncated": (400, "truncated", lambda p: message(p[:20])),
    "empty packet": (400, "Not a Janus packet", lambda p: message(b"")),
    "nan": (400, "non-finite", lambda p: patched(p, PAYLOAD, struct.pack("<f", np.nan))),
    "overflow": (
        400,
        "non-finite logits",
        lambda p: recoded(p, b"float32", np.full((30, 32), 3e38, "<f4").tobytes()),
    ),
    "too many merges": (400, "Impossible schedule", lambda p: patched(p, MERGES, b"\x24\0")),
    "other token count": (400, "Impossible schedule", lambda p: patched(p, MERGES, b"\x01\0")),
    "point past the end": (400, "Received: 9", lambda p: patched(p, POINT, b"\x09\0")),
    "unknown codec": (400, "'brotli'", lambda p: recoded(p, b"brotli", b"")),
    "a PCA codec": (
        400,
        "'quant'). Received: 'pca-fine'",
        lambda p: patched(p, CODEC - 8, b"12345678" + b"pca-fine"),
    ),
    "lzw expands": (413, "limit", lambda p: recoded(p, b"lzw", ncompress.compress(bytes(10**6)))),
    "zstd expands": (
        413,
        "limit",
        lambda p: recoded(p, b"quant", zstandard.compress(bytes(10**6))),
    ),
    "not an image": (400, "image", lambda p: message(b"just some words", "image")),
    "too many pixels": (400, "8000", lambda p: message(huge_png(), "image")),
    "empty body": (400, "JSON", lambda p: (b"", {})),
    "file without the header": (400, LENGTH, lambda p: (huge_png(), {})),
    "deep JSON": (400, "JSON", lambda p: ('{"a":' + "[" * 100_000, {})),
    "binary without the header": (400, f"its length as `{LENGTH}`", lambda p: (message(p)[0], {})),
    "a control character": (
        400,
        "`\\x1b[2J\\n`",
        lambda p: plain(outputs=[{"name": "logits", "parameters": {"\x1b[2J\n": 1}}]),
    ),
    "a number for bytes": (400, "got `int`", lambda p: plain({"data": [7]})),
    "no data": (400, "`data`", lambda p: plain({"data": None})),
    "too many frames": (413, "limit is 64", lambda p: plain({"shape": [65], "data": [""] * 65})),
    "a plan beside a packet": (400, "own plan", lambda p: message(p, cost=0.5)),
    "wide JSON": (413, "1000000 values", lambda p: plain({"data": [[]] * 600_000})),
    "a list": (400, "JSON object", lambda p: ("[]", {})),
    "no inputs": (400, "inputs", lambda p: ("{}", {})),
    "unknown input": (400, "'photo'", lambda p: plain({"name": "photo"})),
    "datatype": (400, "FP32", lambda p: plain({"datatype": "FP32", "data": [1]})),
    "unknown datatype": (400, "'FP64'", lambda p: plain({"datatype": "FP64"})),
    "shape": (400, "[2]", lambda p: plain({"shape": [2]})),
    "base64": (400, "base64", lambda p: plain({"data": ["%%"]})),
    "unknown output": (400, "'tokens'", lambda p: plain(outputs=[{"name": "tokens"}])),
    "timeout": (400, "-5", lambda p: message(p, timeout=-5)),
    "header length": (400, "'many'", lambda p: (message(p)[0], {LENGTH: "many"})),
    "header past the body": (400, "'999'", lambda p: (b"{}", {LENGTH: "999"})),
    "short tensor": (400, "bytes follow", lambda p: (message(p)[0][:-1], message(p)[1])),
    "bytes without their length": (400, "4-byte length", lambda p: unprefixed(p)),
    "compressed": (415, "gzip", lambda p: (b"x", {"Content-Encoding": "gzip"})),
    "long body": (413, "33554432", lambda p: (bytes(2**25 + 1), {})),
    "long chunked body": (413, "33554432", lambda p: (iter([bytes(2**20)] * 33), {})),
    "unknown model": (404, "cats", lambda p: (*message(p), "/v2/models/cats/infer")),
    "model version": (404, "'3'", lambda p: (*message(p), "/v2/models/vit/versions/3/infer")),
    "unknown route": (404, "/predict", lambda p: (*message(p), "/predict")),
    "method": (405, "POST", lambda p: (*message(p), "/metrics")),
}


@pytest.mark.parametrize("case", CASES)
def test_refused_then_served(url, packet, good, assert_right, case):
    status, cause, make = CASES[case]
    caller = Caller(url)
    reply = caller.post(*make(packet))
    assert (reply.status, cause in reply.json["error"]) == (status, True), reply.body
    assert reply.headers["Keras-Janus"] == kj.__version__
    assert_right(caller.post(*good))


def test_a_long_body_is_refused_before_it_is_sent(url):
    with raw_socket(url, head(10**12)) as connection:
        assert reply_on(connection).status == 413


def test_what_is_not_http_is_refused(url, good, assert_right):
    with raw_socket(url, b"\x16\x03\x01 hello\r\n\r\n") as connection:
        assert reply_on(connection).status == 400
    assert_right(Caller(url).post(*good))


def test_a_refusal_does_not_wait_for_the_engine(gated, good):
    server = gated()
    held = server.occupy(good)
    assert Caller(server.url).post(*message(b"hello")).status == 400
    held.close()


def test_a_failing_engine_is_the_servers_fault(gated, good, assert_right):
    server = gated()
    server.engine.failure = ValueError("/secret/path")
    reply = Caller(server.url).post(*good, INFER)
    assert (reply.status, reply.headers["Keras-Janus"]) == (500, kj.__version__)
    assert b"secret" not in reply.body
    server.engine.failure = None
    assert_right(Caller(server.url).post(*good))
