"""The HTTP client, against real servers on loopback."""

import base64
import gzip
import hashlib
import os
import re
import socket
import time
import traceback
from http.server import BaseHTTPRequestHandler

import pytest

from keras_janus.core.http import CertificateError, HttpClient, HttpError, without_secrets
from tests.server.support import certificate
from tests.streams.support import serving

LOGIN = "Basic " + base64.b64encode(b"me:a/b").decode()


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def answering(answer, seen=None):
    """A handler that replies with `answer(request)`: a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if seen is not None:
                seen.append(self)
            status, headers, body = answer(self)
            self.send_response(status, "hunter2")
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    return Handler


def hello(_):
    return 200, {}, b"hello"


def fetch(url, headers=None, timeout=20, **options):
    with HttpClient(timeout, **options).get(url, headers) as reply:
        return b"".join(iter(lambda: reply.read1(1000), b""))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://admin:hunter2@cam:554/live", "rtsp://cam:554/live"),
        ("rtsp://admin:hun@ter/2#@cam/live", "rtsp://cam/live"),
        ("http://cam/video.cgi?user=a&pwd=hunter2", "http://cam/video.cgi"),
        ("http://cam/video.cgi?user=a&pwd=x@hunter2", "http://..."),
        ("rtsp://cam/user=admin_password=hunter2_channel=1.sdp", "rtsp://cam"),
        ("admin:hunter2@cam/live", "cam/live"),
        ("rtsps://cam:7441/hunter2?enableSrtp", "rtsps://cam:7441/..."),
        ("https://cam/hls/hunter2/index.m3u8", "https://cam/hls/..."),
        ("https://cam/live/hunter.m3u8", "https://cam/live/..."),
        ("https://cam/live/73914620", "https://cam/live/..."),
        ("https://cam/x@hunter2/live", "https://..."),
        ("rtsp://cam/Streaming/Channels/101", "rtsp://cam/Streaming/Channels/101"),
        ("http://[::1]:80/live", "http://[::1]:80/live"),
        ("127.0.0.1:9/m?token=hunter2", "127.0.0.1:9/..."),
        ("https//user:hunter2@host", "https//host"),
        ("https:/user:hunter2@host", "https:/host"),
        ("https://user:hunter2.host/live", "https://user..."),
        ("https://host&token=hunter2", "https://host..."),
    ],
)
def test_a_shown_url_holds_no_secret(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.parametrize(
    ("login", "options"),
    [
        ("me:a%2Fb@", {}),
        ("me@", {"password": "a/b"}),
    ],
)
def test_a_login_follows_a_redirect_only_on_its_own_server(login, options):
    ours, theirs = [], []
    with serving(answering(hello, theirs)) as other:
        moves = {"/a%20b?k=1": "/next", "/next": other}
        with serving(answering(lambda r: (302, {"Location": moves[r.path]}, b""), ours)) as url:
            assert fetch(url.replace("//", f"//{login}") + "/a b?k=1", **options) == b"hello"
    assert [x.headers["Authorization"] for x in ours + theirs] == [LOGIN, LOGIN, None]


def test_a_camera_that_asks_for_digest_never_gets_the_password():
    def md5(*parts):
        return hashlib.md5(":".join(parts).encode()).hexdigest()

    def camera(request):
        given = dict(re.findall(r'(\w+)="([^"]*)"', request.headers.get("Authorization", "")))
        if given.get("response") == md5(md5("me", "cam", "a/b"), "n0", md5("GET", "/live")):
            return hello(request)
        return 401, {"WWW-Authenticate": 'Digest realm="cam", nonce="n0"'}, b""

    with serving(answering(camera, seen := [])) as url:
        assert fetch(url.replace("//", "//me:a%2Fb@") + "/live", is_camera=True)
    assert [x.headers.get("Authorization", "")[:6] for x in seen] == ["", "Digest"]


def test_a_cookie_is_sent_back():
    def gate(request):
        if request.headers["Cookie"] == "a=1":
            return hello(request)
        return 302, {"Set-Cookie": "a=1", "Location": "/"}, b""

    with serving(answering(gate)) as url:
        assert fetch(url) == b"hello"


def test_a_certificate_needs_its_authority_and_https_does_not_lead_to_http(tmp_path):
    pair, seen = certificate(tmp_path), []
    with serving(answering(hello, seen)) as plain:
        handler = answering(
            lambda r: hello(r) if r.path == "/" else (302, {"Location": plain}, b"")
        )
        with serving(handler, pair) as url:
            assert fetch(url, ca_file=pair[0]) == b"hello"
            with pytest.raises(CertificateError, match="certificate is not trusted"):
                fetch(url)
            with pytest.raises(HttpError, match="redirects to http, which is not secure"):
                fetch(f"{url}/down", ca_file=pair[0])
            assert not seen
            assert fetch(f"{url}/down", ca_file=pair[0], is_camera=True) == b"hello"
    with pytest.raises(ValueError, match="`ca_file` is unusable"):
        HttpClient(1, ca_file=tmp_path / "absent")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((403, {}, b""), "the server answers 403 Forbidden$"),
        ((200, {"Content-Length": 99}, b"short"), "cut short"),
        ((200, {"Content-Encoding": "gzip"}, b"not gzip"), "malformed"),
        ((200, {"Content-Encoding": "gzip"}, gzip.compress(b"a" * 50)[:-9]), "cut short"),
        ((200, {"Transfer-Encoding": "chunked"}, b"9\r\nshort"), "cut short"),
        ((302, {"Location": "/hunter2"}, b""), "more than 10 times"),
        ((302, {"Location": "file:///hunter2"}, b""), "redirects to file"),
    ],
)
def test_a_failure_names_its_cause_and_no_secret(reply, cause):
    secret = "hunter2"
    with serving(answering(lambda _: reply)) as url, pytest.raises(HttpError, match=cause) as error:
        fetch(f"{url}/{secret}?token={secret}")
    assert secret not in "".join(traceback.format_exception(error.value))


def test_a_compressed_body_is_decompressed_and_has_no_size():
    reply = 200, {"Content-Encoding": "gzip"}, gzip.compress(b"a" * 5000)
    with serving(answering(lambda _: reply)) as url, HttpClient(20).get(url) as body:
        assert (body.size, body.read1(9999)) == (None, b"a" * 5000)


def test_a_post_follows_no_redirect():
    with serving(answering(lambda _: (307, {"Location": "/b"}, b""), seen := [])) as url:
        with pytest.raises(HttpError) as error:
            HttpClient(20).post(url, b"{}", {"Content-Type": "application/json"})
        assert error.value.status == 307
    assert [(x.command, x.body, x.headers["Content-Type"]) for x in seen] == [
        ("POST", b"{}", "application/json")
    ]


def test_a_server_that_is_absent_silent_or_dripping_is_given_up():
    class Dripping(BaseHTTPRequestHandler):
        def do_GET(self):
            for byte in b"HTTP/1.0 200 OK\r\nA: " + b"a" * 2000:
                self.wfile.write(bytes([byte]))
                time.sleep(0.02)

    with serving(Dripping) as url, pytest.raises(HttpError, match="under 1,000 bytes a second"):
        fetch(url, timeout=1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(HttpError, match="refused"):
            fetch(url)
        silent.listen()
        with pytest.raises(HttpError, match=r"silent for 0\.1 s"):
            fetch(url, timeout=0.1)


def test_the_environment_names_the_proxy_and_its_exceptions(monkeypatch):
    with serving(answering(hello, proxied := [])) as proxy, serving(answering(hello)) as url:
        monkeypatch.setenv("http_proxy", proxy.replace("http://", "me:a%2Fb@"))
        fetch(f"{url}/a")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        fetch(f"{url}/b")
    assert [(x.path, x.headers["Proxy-Authorization"]) for x in proxied] == [(f"{url}/a", LOGIN)]


def test_a_password_never_goes_in_the_clear_to_a_proxy_that_is_named_with_https(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"127.0.0.1:{proxy.getsockname()[1]}"
        monkeypatch.setenv("https_proxy", f"https://me:secret@{address}")
        with pytest.raises(HttpError, match="named with http://"):
            fetch("https://127.0.0.1:1/a", timeout=0.1)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
