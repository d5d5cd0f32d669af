"""A stream's first frame with regions drawn on it, by which to place them."""

import io
import itertools
import threading
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from PIL import Image, ImageDraw

from keras_janus.core.files import write_atomically
from keras_janus.core.terminal import printable
from keras_janus.media.images import load_image
from keras_janus.media.regions import Region, pixel_box
from keras_janus.media.streams.read_ahead import read_ahead
from keras_janus.media.streams.sources import Options, StreamSource, reader_of
from keras_janus.media.video import VideoError

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_COLOURS = ("yellow", "cyan", "magenta", "lime", "orange")


def save_preview(source: StreamSource, regions: Mapping[str, Region], path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"A frame is saved as {', '.join(_FORMATS)}. Received: {path}")
    stop = threading.Event()
    with closing(read_ahead(reader_of(source, Options())(stop), stop)) as frames:
        if (frame := next(frames, None)) is None:
            raise VideoError("The stream has no frames")
        image = load_image(frame.load())
    _draw(image, regions)
    image.save(buffer := io.BytesIO(), _FORMATS[path.suffix.lower()])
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
