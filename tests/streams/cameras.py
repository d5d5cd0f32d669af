"""An RTSP camera on loopback: MediaMTX, fed H.264 whose frames show when they were taken."""

import itertools
import json
import socket
import subprocess
import threading
import time
from fractions import Fraction

import av
import numpy as np

BITS = 32
PASSWORD = "s3cret@home"


def now_ms():
    return int(time.monotonic() * 1000) % 2**BITS


def stamped(picture, number):
    """`picture` with `number` across its top quarter, as black and white stripes."""
    height, width = picture.shape[:2]
    frame = picture.copy()
    frame[: height // 4] = 255 * (number >> (np.arange(width) * BITS // width) & 1)[:, None]
    return frame


def stamp_of(frame):
    """Reads the stripes, also after a resize that crops nothing."""
    centres = (2 * np.arange(BITS) + 1) * frame.shape[1] // (2 * BITS)
    return int((frame[frame.shape[0] // 8, centres, 0] > 127) @ (1 << np.arange(BITS)))


class RtspCamera:
    def __init__(self, folder, pictures, fps=30):
        self._pictures, self._fps = pictures, fps
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"rtsp://admin:{PASSWORD}@127.0.0.1:{self.port}/live"
        rights = [{"action": "publish"}, {"action": "read"}]
        settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [{"user": "admin", "pass": PASSWORD, "permissions": rights}],
            "paths": {"live": {}},
        }
        self._settings, self.log = folder / "mediamtx.yml", folder / "mediamtx.log"
        self._settings.write_text(json.dumps(settings))

    def start(self):
        with self.log.open("w") as log:
            self.server = subprocess.Popen(["mediamtx", self._settings], stdout=log, stderr=log)
        self._stop = threading.Event()
        self._publisher = threading.Thread(target=self._publish, daemon=True)
        try:
            self.wait_for("[RTSP]")
            self._publisher.start()
            self.wait_for("is publishing")
        except TimeoutError:
            self.server.kill()
            raise
        return self

    def kill(self):
        self._stop.set()
        self.server.kill()
        self.server.wait()
        self._publisher.join()

    def wait_for(self, words):
        give_up = time.monotonic() + 30
        while words not in self.log.read_text():
            if time.monotonic() > give_up:
                raise TimeoutError(f"MediaMTX never logged {words!r}: {self.log.read_text()}")
            time.sleep(0.02)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def _publish(self):
        options = {"rtsp_transport": "tcp"}
        try:
            with av.open(self.url, "w", "rtsp", options=options) as container:
                film(container, self._pictures, self._fps, self._stop)
        except av.FFmpegError:
            if not self._stop.is_set():
                raise


def film(container, pictures, fps, stop):
    """Encodes in real time. As a camera does, it leaves out a frame for which it is too late."""
    tuning = {"preset": "ultrafast", "tune": "zerolatency", "g": str(fps), "threads": "1"}
    stream = container.add_stream("libx264", rate=fps, options=tuning)
    stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
    start, index = time.monotonic(), 0
    for picture in itertools.cycle(pictures):
        if stop.wait(start + index / fps - time.monotonic()):
            return
        frame = av.VideoFrame.from_ndarray(stamped(picture, now_ms()), format="rgb24")
        frame.pts, frame.time_base = index, Fraction(1, fps)
        container.mux(stream.encode(frame))
        index = max(index + 1, int((time.monotonic() - start) * fps))
