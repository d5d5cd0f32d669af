"""Live sources, from real servers on loopback."""

import errno
import io
import itertools
import os
import shutil
import threading
import time
import traceback
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler

import av
import numpy as np
import pytest
from PIL import Image

from keras_janus.media import decoding, opening, streams
from keras_janus.media.video import VideoError
from tests.streams.cameras import PASSWORD, RtspCamera, film, now_ms, stamp_of
from tests.streams.support import eventually, released, serving, slowly, until, values, watched
from tests.video.films import number_of, numbered, write

GREY = [np.full((64, 256, 3), 128, np.uint8)]
SHAPE = GREY[0].shape


@pytest.fixture
def camera(tmp_path):
    if not shutil.which("mediamtx"):
        pytest.skip("needs MediaMTX, an RTSP server, on PATH (conda-forge has it)")
    with RtspCamera(tmp_path, GREY) as running:
        yield running


def test_an_rtsp_server_is_killed_and_restarted(camera, caplog):
    with closing(watched(camera.url, slowly(stamp_of, 0.1), shape=SHAPE)) as stream:
        results = until(stream, lambda result: result.seconds > 1)
        camera.kill()
        time.sleep(1)  # Long enough for attempts that fail.
        camera.start()
        back = now_ms()
        results += until(stream, lambda result: result.logits[0] > back)
    camera.wait_for("torn down")
    eventually(released)

    seconds, taken = np.array([r.seconds for r in results]), np.array(values(results)) / 1000
    assert (np.diff(seconds) > 0).all()
    assert (np.diff(taken) > 0).all()
    assert np.diff(seconds).max() > 1
    assert sum(r.dropped for r in results) > 0
    (line,) = caplog.messages
    assert f"Lost rtsp://127.0.0.1:{camera.port}/live" in line
    assert PASSWORD[:6] not in line


def test_an_rtsp_password_comes_from_the_environment(camera, monkeypatch):
    monkeypatch.setenv("KERAS_JANUS_CAMERA_PASSWORD", PASSWORD)
    with closing(watched(camera.url.replace(f":{PASSWORD}", ""), stamp_of, shape=SHAPE)) as stream:
        assert 0 < next(stream).logits[0] <= now_ms()


def test_a_wrong_password_raises_and_is_not_shown(camera):
    url = camera.url.replace(PASSWORD, "hunter2")
    with pytest.raises(VideoError, match="401") as caught:
        next(watched(url))
    assert caught.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url",
    [
        "rtsp:/a:hunter2@cam",
        "rtsp://a:hunter2/x@cam",
        "x2://a:hunter2@b",
        "rtsp:/cam/hunter2",
        "cam:554/hunter2",
    ],
)
def test_a_mistyped_url_is_refused_unopened_and_without_its_password(url):
    with pytest.raises(VideoError) as caught:
        watched(url)
    assert "hunter2" not in str(caught.value)


def test_a_file_over_http_drops_nothing_and_ends(tmp_path):
    write(tmp_path / "a.mp4", 40, movflags="faststart")
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:
        assert values(watched(f"{url}/a.mp4", slowly(number_of, 0.002))) == list(range(40))
        with pytest.raises(VideoError, match="404"):
            next(watched(f"{url}/b.mp4"))


def test_a_silent_mjpeg_camera_is_reconnected_with_a_growing_wait(monkeypatch, caplog):
    monkeypatch.setattr(decoding, "SILENCE_SECONDS", 2.0)
    monkeypatch.setattr(streams, "FIRST_WAIT_SECONDS", 0.1)
    visits, over = [], threading.Event()

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(time.monotonic())
            if 1 < len(visits) < 5:
                return self.send_error(503)
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            Image.fromarray(numbered(len(visits))).save(file := io.BytesIO(), "JPEG")
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
            with suppress(OSError):
                self.wfile.write(30 * (head % file.tell() + file.getvalue() + b"\r\n"))
            over.wait()

    with serving(Camera) as url, closing(watched(f"{url}/video?pwd=hunter2", number_of)) as stream:
        results = until(stream, lambda result: result.logits[0] == 5)
        stream.close()
        over.set()
    assert (np.diff(visits)[1:] >= [0.2, 0.4, 0.8]).all()
    assert results[-1].seconds > 2
    assert caplog.messages == [
        f"Lost {url}/video (it was silent for 2 s). Reconnecting until it is back"
    ]


@contextmanager
def piped_camera():
    reading, writing = os.pipe()
    stop = threading.Event()

    def send():
        with suppress(OSError), av.open(f"pipe:{writing}", "w", "mpegts") as container:
            film(container, GREY, 30, stop)
        os.close(writing)

    threading.Thread(target=send, daemon=True).start()
    with os.fdopen(reading, "rb") as pipe:
        yield pipe
        stop.set()


def test_a_camera_in_a_pipe_is_live():
    with piped_camera() as pipe:
        results = list(itertools.islice(watched(pipe, slowly(stamp_of, 0.2), shape=SHAPE), 4))
    assert sum(r.dropped for r in results) > 4


def test_a_slow_decoder_skips_to_a_key_frame(monkeypatch):
    decode = decoding.Decoder.decode
    monkeypatch.setattr(
        decoding.Decoder, "decode", lambda *given: time.sleep(0.15) or decode(*given)
    )
    with piped_camera() as pipe, closing(watched(pipe, stamp_of, shape=SHAPE, live=True)) as stream:
        results = until(stream, lambda result: result.seconds > 2)
    assert len(results) < 40 < len(results) + sum(r.dropped for r in results)


@pytest.mark.parametrize("wakes", [True, False])
def test_a_camera_that_says_try_again_is_waited_for(tmp_path, monkeypatch, caplog, wakes):
    """As AVFoundation's does between any two frames."""
    path, opened = write(tmp_path / "a.ts", 20), []

    class Camera:
        def __init__(self):
            self._container = av.open(path)
            self._packets = self._container.demux()
            opened.append(self)

        def __getattr__(self, name):
            return getattr(self._container, name)

        def demux(self):
            if wakes:
                if (packet := next(self._packets, None)) is None:
                    return
                yield packet
            raise av.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr(opening, "open_container", lambda *_, **__: closing(Camera()))
    if wakes:
        assert values(watched(9999, number_of, live=False)) == list(range(20))
        assert (len(opened), caplog.messages) == (1, [])
    else:
        monkeypatch.setattr(decoding, "SILENCE_SECONDS", 0.05)
        with pytest.raises(VideoError, match="silent"):
            next(watched(9999))
