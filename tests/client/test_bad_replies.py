"""A real server behind a relay that spoils its replies, as proxies and faults do."""

import http.client
import http.server
import json
import re
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.runtime.protocol import HEADER_LENGTH


@contextmanager
def relay(server, spoil, seconds_a_byte=0):
    """`spoil` takes and returns a reply's status, headers and body. It also gets the path."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            far = http.client.HTTPConnection("127.0.0.1", server.port)
            far.request(self.command, self.path, sent, dict(self.headers))
            reply = far.getresponse()
            headers = {key.title(): value for key, value in reply.getheaders()}
            status, headers, body = spoil(self.path, reply.status, headers, reply.read())
            far.close()
            self.send_response_only(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            with suppress(OSError):
                self.end_headers()
                for part in [bytes([byte]) for byte in body] if seconds_a_byte else [body]:
                    self.wfile.write(part)
                    time.sleep(seconds_a_byte)

        do_GET = do_POST

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as near:
        threading.Thread(target=near.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{near.server_port}"
        near.shutdown()


def with_nan(status, headers, body):
    return status, headers, body[:-4] + np.float32("nan").tobytes()


def with_another_id(status, headers, body):
    return status, headers, re.sub(rb'"id":"\w{16}"', b'"id":"' + b"0" * 16 + b'"', body)


def with_negative_time(status, headers, body):
    length = int(headers[HEADER_LENGTH])
    text = body[:length].replace(b'"server_ms":', b'"server_ms":-')
    return status, headers | {HEADER_LENGTH: len(text)}, text + body[length:]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda *reply: reply, None),
        (with_nan, "not finite"),
        (with_another_id, "is to request '0000"),
        (with_negative_time, "malformed"),
        (lambda *_: (401, {}, b"<html>Sign in</html>"), "HTTP 401"),
        (lambda *_: (403, {}, b'{"error": "Blocked by policy"}'), "HTTP 403"),
    ],
)
def test_a_spoilt_answer_falls_back(tiny_model, tiny_bundle, server, photo, caplog, spoil, cause):
    with (
        relay(server, lambda path, *reply: spoil(*reply) if "infer" in path else reply) as url,
        kj.Client(tiny_bundle, url, point=2, codec="float32") as client,
    ):
        result = client.classify(photo)
    assert result.answered_by == ("edge" if cause else "cloud")
    assert (cause or "") in caplog.text
    np.testing.assert_allclose(
        result.logits, tiny_model(tiny_model.preprocess(photo))[0], atol=1e-4
    )


def test_a_portal_is_an_outage(tiny_bundle, server, photo):
    with relay(server, lambda *_: (401, {}, b"<html>Sign in</html>")) as url:
        assert kj.Client(tiny_bundle, url, point=2).classify(photo).answered_by == "edge"


def test_a_reply_that_drips_in_is_given_up(tiny_bundle, server, caplog):
    with relay(server, lambda _, *reply: reply, seconds_a_byte=0.05) as url:
        kj.Client(tiny_bundle, url).close()
    assert "no whole reply in 1000 ms" in caplog.text


def test_only_codecs_that_the_server_lists_are_sent(tiny_bundle, server, photo):
    def with_one_codec(path, status, headers, body):
        if "info" in path:
            body = json.dumps(json.loads(body) | {"codecs": ["jpeg50"]}).encode()
        return status, headers, body

    with relay(server, with_one_codec) as url, kj.Client(tiny_bundle, url) as client:
        assert client._device.strategy.codecs == ["jpeg50"]
        with kj.Client(tiny_bundle, url, point=2) as forced:
            assert forced.classify(photo).bytes_sent == 0
