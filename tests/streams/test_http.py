"""Feeds over HTTP and HTTPS, from real servers on loopback."""

import base64
import io
import itertools
import os
import re
import selectors
import socket
import subprocess
import traceback
from contextlib import closing
from http.server import BaseHTTPRequestHandler

import pytest
from PIL import Image

from keras_janus.media.video import VideoError
from tests.server.support import certificate
from tests.streams.support import serving, until, values, watched
from tests.video.films import number_of, numbered, write

ALL = list(range(30))


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return [certificate(tmp_path_factory.mktemp("tls")) for _ in range(2)]


@pytest.fixture
def trusted(certificates, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates[0][0]))
    return certificates[0]


def site(files, length=len, allow=lambda handler: True):
    """A handler for `files`: by name, bytes, a function that gives them, or a redirect's target."""

    class Site(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def reply(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            body = files.get(self.path[1:])
            body = body() if callable(body) else body
            if not allow(self):
                return self.reply(401, {"WWW-Authenticate": 'Basic realm="camera"'})
            if body is None:
                return self.reply(404, {})
            if isinstance(body, str):
                return self.reply(302, {"Location": body})
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                body = body[int(span[1]) : int(span[2]) + 1]
            if length == "chunks":
                body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
                return self.reply(200, {"Transfer-Encoding": "chunked"}, body)
            self.reply(200, {"Content-Length": length(body)} if length else {}, body)

    return Site


def hls(folder, **options):
    """The files of 30 frames in three segments, as FFmpeg writes them."""
    write(folder / "index.m3u8", 30, rate=10, codec="libx264", gop=10, hls_time="1", **options)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        ("frag_keyframe+empty_moov", None),
        ("frag_keyframe+empty_moov", "chunks"),
        ("frag_keyframe", None),
        ("frag_keyframe+empty_moov", lambda _: 2**31 - 1),
    ],
)
def test_a_live_mp4_is_reconnected(tmp_path, caplog, flags, length):
    films = [
        write(tmp_path / "a.mp4", [numbered(n)] * 60, movflags=flags).read_bytes() for n in (1, 2)
    ]
    visits = itertools.chain(films[:1], itertools.repeat(films[1]))
    with (
        serving(site({"live.mp4": lambda: next(visits)}, length)) as url,
        closing(watched(f"{url}/live.mp4", number_of)) as stream,
    ):
        assert until(stream, lambda result: result.logits[0] == 2)[-1].age_ms is not None
    assert caplog.messages[0].startswith(f"Lost {url}/live.mp4")


@pytest.mark.parametrize(
    ("name", "options", "length"),
    [
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}, len),
        ("a.mp4", {"movflags": "faststart"}, None),
        ("a.mkv", {}, "chunks"),
    ],
)
def test_a_recording_with_a_length_or_a_duration_ends(tmp_path, caplog, name, options, length):
    data = write(tmp_path / name, 30, **options).read_bytes()
    with serving(site({name: data}, length)) as url:
        assert values(itertools.islice(watched(f"{url}/{name}", number_of), 31)) == ALL
    assert not caplog.messages


@pytest.mark.parametrize("length", [len, None, "chunks"])
@pytest.mark.parametrize(
    ("name", "kind"), [("snapshot.jpg", "JPEG"), ("image", "JPEG"), ("image.cgi", "PNG")]
)
def test_a_snapshot_is_called_a_still(caplog, name, kind, length):
    Image.fromarray(numbered(5)).save(file := io.BytesIO(), kind)
    with serving(site({name: file.getvalue()}, length)) as url:
        assert values(itertools.islice(watched(f"{url}/{name}", number_of), 2)) == [5]
    (line,) = caplog.messages
    assert line.startswith(f"{url}/{name} is a still")


@pytest.mark.parametrize(
    "options", [{}, {"hls_segment_type": "fmp4"}, {"hls_flags": "single_file"}]
)
def test_hls_plays_from_a_trusted_server_behind_a_login_and_a_redirect(tmp_path, trusted, options):
    files = {f"hls/{name}": data for name, data in hls(tmp_path, **options).items()}
    files["live.m3u8"] = "/hls/master.m3u8"
    files["hls/master.m3u8"] = b"#EXTM3U\r\n#EXT-X-STREAM-INF:BANDWIDTH=9\r\nindex.m3u8\r\n"
    login = "Basic " + base64.b64encode(b"admin:a/b").decode()
    handler = site(files, allow=lambda request: request.headers["Authorization"] == login)
    with serving(handler, trusted) as url:
        url = url.replace("//", "//admin:a%2Fb@")
        assert values(watched(f"{url}/live.m3u8", number_of)) == ALL


def test_encrypted_hls_plays(tmp_path, trusted):
    files, key, iv = hls(tmp_path), b"sixteen byte key", "07" * 16
    command = ["openssl", "enc", "-aes-128-cbc", "-K", key.hex(), "-iv", iv]
    for name in ("index0.ts", "index1.ts", "index2.ts"):
        files[name] = subprocess.check_output(command, input=files[name])
    tag = f'#EXT-X-KEY:METHOD=AES-128,URI="key",IV=0x{iv}\n#EXTINF'.encode()
    files |= {"key": key, "index.m3u8": files["index.m3u8"].replace(b"#EXTINF", tag, 1)}
    with serving(site(files), trusted) as url:
        assert values(watched(f"{url}/index.m3u8", number_of)) == ALL


@pytest.mark.parametrize("segment", [b"index0.ts", b"index2.ts"])
def test_a_segment_from_an_untrusted_server_is_refused(tmp_path, trusted, certificates, segment):
    files, asked = hls(tmp_path), []
    stranger = site(dict(files), allow=lambda request: not asked.append(request.path))
    with serving(stranger, certificates[1]) as other, serving(site(files), trusted) as url:
        files["index.m3u8"] = files["index.m3u8"].replace(segment, f"{other}/".encode() + segment)
        with pytest.raises(VideoError, match="certificate is not trusted"):
            list(watched(f"{url}/index.m3u8"))
        with pytest.raises(VideoError, match="certificate may not be trusted"):
            list(watched(f"{other}/index.m3u8"))
    assert not asked


def test_a_malformed_link_is_not_quoted(tmp_path):
    files = hls(tmp_path)
    files["index.m3u8"] = files["index.m3u8"].replace(b"index0", b"http://[hunter2/index0")
    with serving(site(files)) as url, pytest.raises(VideoError, match=r"a link is malformed$"):
        next(watched(f"{url}/index.m3u8"))


def test_a_playlist_leads_to_no_local_file(tmp_path):
    files = hls(tmp_path)
    files["index.m3u8"] = files["index.m3u8"].replace(b"index", f"file://{tmp_path}/index".encode())
    with serving(site(files)) as url, pytest.raises(VideoError, match="cannot be fetched"):
        next(watched(f"{url}/index.m3u8"))


@pytest.mark.parametrize("marked", [True, False])
def test_a_missing_segment_is_skipped_with_a_warning_unless_it_is_marked(tmp_path, caplog, marked):
    files = hls(tmp_path)
    del files["index0.ts"]
    if marked:  # MediaMTX starts its playlists so.
        files["index.m3u8"] = files["index.m3u8"].replace(b"#EXTINF", b"#EXT-X-GAP\n#EXTINF", 1)
    with serving(site(files)) as url:
        assert values(watched(f"{url}/index.m3u8", number_of)) == ALL[10:]
    assert caplog.messages == [f"Missing segments are skipped in {url}/index.m3u8"] * (not marked)


def test_a_refused_segment_raises_without_its_token(tmp_path, capfd):
    token = "hunter2"
    files = {f"{token}/{name}": data for name, data in hls(tmp_path).items()}
    handler = site(files, allow=lambda request: not request.path.endswith("2.ts"))
    with serving(handler) as url, pytest.raises(VideoError, match="401") as caught:
        list(watched(f"{url}/{token}/index.m3u8"))
    assert token not in "".join(traceback.format_exception(caught.value))
    assert capfd.readouterr().err == ""


def test_live_hls_is_reconnected(tmp_path, caplog):
    files = hls(tmp_path)
    head = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n"
    before, after = [head + b"index0.ts\n"] * 2, itertools.repeat(head + b"index2.ts\n")
    playlists = itertools.chain(before, [None], after)
    with (
        serving(site(files | {"live.m3u8": lambda: next(playlists)})) as url,
        closing(watched(f"{url}/live.m3u8", number_of)) as stream,
    ):
        assert until(stream, lambda result: result.logits[0] >= 20)[-1].age_ms is not None
    assert re.match(r"Lost .* answers 404", caplog.messages[0])


@pytest.mark.parametrize("name", ["index0.ts", "index.m3u8"])
@pytest.mark.parametrize("variable", ["http_proxy", "https_proxy"])
def test_https_goes_through_its_own_proxy_only(tmp_path, trusted, monkeypatch, variable, name):
    tunnels, visits = [], []

    class Proxy(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            tunnels.append(self.path)
            port = int(self.path.rpartition(":")[2])
            with (
                socket.create_connection(("127.0.0.1", port)) as far,
                selectors.DefaultSelector() as selector,
            ):
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                selector.register(far, selectors.EVENT_READ, self.connection)
                selector.register(self.connection, selectors.EVENT_READ, far)
                while data := (key := selector.select()[0][0]).fileobj.recv(65536):
                    key.data.sendall(data)

    handler = site(hls(tmp_path), allow=lambda request: not visits.append(request.path))
    with serving(Proxy) as proxy, serving(handler, trusted) as url:
        monkeypatch.setenv(variable, proxy)
        assert values(watched(f"{url}/{name}", number_of)) == (ALL if "m3u8" in name else ALL[:10])
    assert len(tunnels) == (len(visits) if variable == "https_proxy" else 0)


@pytest.mark.parametrize("name", ["index0.ts", "index.m3u8"])
def test_a_password_from_the_environment_may_hold_anything(tmp_path, monkeypatch, caplog, name):
    password = "hunter2 %23#/?@:+[\\]&'\"é"
    login = "Basic " + base64.b64encode(f"admin:{password}".encode()).decode()
    handler = site(hls(tmp_path), allow=lambda request: request.headers["Authorization"] == login)
    monkeypatch.setenv("KERAS_JANUS_CAMERA_PASSWORD", password)
    with serving(handler) as url:
        assert (
            values(watched(f"{url.replace('//', '//admin@')}/{name}", number_of))[:10] == ALL[:10]
        )
        for other in ("//", "//admin:own@", "//guest@"):
            with pytest.raises(VideoError, match="401") as caught:
                next(watched(f"{url.replace('//', other)}/{name}"))
            assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text
