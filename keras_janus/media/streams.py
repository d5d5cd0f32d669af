"""Whatever a user gives as a stream, as frames with times, and a preview of its regions."""

import io
import itertools
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageDraw

from keras_janus.core.checks import is_integer, is_number
from keras_janus.core.files import write_atomically
from keras_janus.core.http import without_secrets
from keras_janus.core.terminal import printable
from keras_janus.media import opening
from keras_janus.media.feeds import feed_frames
from keras_janus.media.frames import TimedFrame, held, read_ahead, thinned
from keras_janus.media.images import ENCODED, ImageError, ImageSource, load_image
from keras_janus.media.preprocessing import Region, pixel_box
from keras_janus.media.video import VideoError, VideoSource, read_frames

logger = logging.getLogger("keras_janus")

StreamSource = VideoSource | int | IO[bytes] | Iterable[ImageSource | tuple[float, ImageSource]]
Reader = Callable[[threading.Event], Generator[TimedFrame, None, None]]

_PREVIEW_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_COLOURS = ("yellow", "cyan", "magenta", "lime", "orange")


@dataclass(frozen=True)
class Options:
    """As in `Client.stream`. With `every_frame`, `fps` only times an iterable's bare frames.

    `min_side` is asked before each JPEG is decoded, since the model may have changed.
    """

    fps: float | None = None
    live: bool | None = None
    min_side: Callable[[], int | None] = lambda: None
    every_frame: bool = False

    @property
    def wanted_fps(self) -> float | None:
        return None if self.every_frame else self.fps


def reader_of(source: StreamSource, options: Options) -> Reader:
    """Checks `source`. Nothing is opened until the reader is called and iterated."""
    item: Any = source
    if address := _address_of(item):
        live = False if options.live is None and opening.can_seek(address.file) else options.live
        return _thinning(partial(feed_frames, address, live), options.wanted_fps)
    if isinstance(item, io.BytesIO):
        item = item.getvalue()
    if isinstance(item, ENCODED):
        return partial(_file_frames, item, options)
    if not isinstance(item, Iterable) or (isinstance(item, np.ndarray) and item.ndim != 4):
        raise VideoError(
            "A stream is a video, a camera's number, a URL, '-' or an iterable of frames. "
            f"Received: {type(item).__name__}"
            + (f" of shape {item.shape}" if isinstance(item, np.ndarray) else "")
        )
    return _thinning(partial(_given_frames, item, options), options.wanted_fps)


def _thinning(reader: Reader, fps: float | None) -> Reader:
    def read(stop: threading.Event) -> Generator[TimedFrame, None, None]:
        with closing(reader(stop)) as frames:
            yield from thinned(frames, fps)

    return read


def _address_of(source: Any) -> opening.Address | None:
    if is_integer(source):
        return opening.camera_address(int(source))
    if _is_open_file(source):
        return opening.file_address(source)
    return _named_address(os.fspath(source)) if isinstance(source, str | os.PathLike) else None


def _named_address(text: str) -> opening.Address | None:
    """None for a plain file."""
    path = Path(text)
    if text == "-":
        if os.isatty(0):
            raise VideoError("Standard input is a terminal: pipe a video into it")
        return opening.pipe_address(text)
    if re.match(r"\s*[A-Za-z][\w+]+://", text):
        return opening.url_address(text)
    if path.is_char_device():
        return opening.camera_address(text)
    if path.is_fifo():
        return opening.pipe_address(text)
    if path.is_dir():
        raise VideoError(f"{text} is a folder, and a stream is one video or camera")
    if path.exists():
        return None
    if text.isdecimal():
        return opening.camera_address(int(text))
    # It may be a mistyped URL, with a password.
    mistyped = re.search(r":.*@|[?&].*=|^\s*[\w.+-]{2,}:[/\d]", text)
    name = without_secrets(text) if mistyped else text
    raise VideoError(f"Cannot read {name}: it is no file, and no URL such as rtsp://host/path")


def _is_open_file(source: Any) -> bool:
    # Not all are `IOBase`, as `tempfile`'s. And `read` is no sign: a camera's gives a frame.
    is_file = isinstance(source, io.IOBase) or hasattr(source, "readinto")
    return is_file and not isinstance(source, io.BytesIO)


def _file_frames(
    source: VideoSource, options: Options, stop: threading.Event
) -> Generator[TimedFrame, None, None]:
    """A file that is called live plays at its own speed, as a stand-in for a camera."""
    start = None
    frames: Any = read_frames(source, options.wanted_fps)
    with closing(frames):
        for seconds, pixels in frames:
            start = start or time.monotonic() - seconds
            if stop.wait(start + seconds - time.monotonic() if options.live else 0):
                return
            yield TimedFrame(seconds, held(pixels), bool(options.live))


def _given_frames(
    items: Iterable[Any], options: Options, stop: threading.Event
) -> Generator[TimedFrame, None, None]:
    start, last, skipped = None, -math.inf, 0
    with closing(items) if isinstance(items, Generator) else nullcontext():
        for index, item in enumerate(items):
            if stop.is_set():
                return
            now = time.monotonic()
            start = start or now
            timed = isinstance(item, tuple) and len(item) == 2
            if timed:
                seconds, item = item
                if not is_number(seconds) or not last <= seconds < math.inf:
                    raise VideoError(
                        "In pairs of (seconds, frame), the seconds must be numbers that never "
                        f"fall. Received: {seconds!r:.40} for frame {index}"
                    )
            else:
                seconds = index / options.fps if options.fps and not options.live else now - start
            try:  # This copies, since a camera's library may fill one buffer again and again.
                pixels = np.asarray(load_image(item, min_side=options.min_side()))
            except ImageError as error:
                if not isinstance(item, ENCODED):
                    raise
                logger.warning("Skipped. %s", error)
                skipped += 1
                continue
            live = bool(options.live)
            untimed = not (timed or live or options.fps)
            yield TimedFrame(float(seconds), held(pixels), live, now, skipped, untimed)
            last, skipped = seconds, 0


def save_preview(source: StreamSource, regions: Mapping[str, Region], path: Path) -> None:
    """Saves the first frame with `regions` drawn on it, by which to place them."""
    if path.suffix.lower() not in _PREVIEW_FORMATS:
        raise ValueError(f"A frame is saved as {', '.join(_PREVIEW_FORMATS)}. Received: {path}")
    stop = threading.Event()
    with closing(read_ahead(reader_of(source, Options())(stop), stop)) as frames:
        if (frame := next(frames, None)) is None:
            raise VideoError("The stream has no frames")
        image = load_image(frame.load())
    _draw(image, regions)
    image.save(buffer := io.BytesIO(), _PREVIEW_FORMATS[path.suffix.lower()])
    write_atomically(path, buffer.getvalue())


def _draw(image: Image.Image, regions: Mapping[str, Region]) -> None:
    pen, line = ImageDraw.Draw(image), max(min(image.size) // 200, 1)
    for (name, region), colour in zip(regions.items(), itertools.cycle(_COLOURS)):
        left, top, right, bottom = pixel_box(region, image.size)
        pen.rectangle((left, top, right - 1, bottom - 1), outline=colour, width=line)
        corner, size = (left + 3 * line, top + 2 * line), max(10 * line, 12)
        pen.text(
            corner, printable(name), colour, font_size=size, stroke_width=line, stroke_fill="black"
        )
