"""Small videos whose frames show their own number."""

from fractions import Fraction

import av
import numpy as np

BITS, STRIPE = 12, 4
CODECS = {
    "mp4": "libx264",
    "mov": "mpeg4",
    "mkv": "libx264",
    "webm": "libvpx-vp9",
    "avi": "mpeg4",
    "ts": "libx264",
    "mpg": "mpeg2video",
    "flv": "flv",
    "wmv": "wmv2",
}


def numbered(index):
    """A 32 x 48 frame with `index` in binary, as black and white stripes."""
    row = np.repeat((index >> np.arange(BITS)) & 1, STRIPE) * 255
    return np.ascontiguousarray(np.broadcast_to(row[None, :, None], (32, 48, 3)), np.uint8)


def number_of(frame):
    stripes = frame.reshape(32, BITS, STRIPE, -1).mean(axis=(0, 2, 3)) > 127
    return int(stripes @ (1 << np.arange(BITS)))


def write(path, frames, *, rate=30, milliseconds=None, codec=None, gop=12, prepare=None, **options):
    """Encodes `frames`, or that many numbered ones, at `rate` or at the given times."""
    frames = [numbered(i) for i in range(frames)] if isinstance(frames, int) else frames
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec or CODECS[path.suffix[1:]], rate=rate)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        stream.codec_context.gop_size = gop
        stream.codec_context.thread_count = 1
        if stream.codec_context.name == "libx264":
            stream.codec_context.options = {"sc_threshold": "0", "b_strategy": "0", "bf": "2"}
        unit = Fraction(1, 1000 if milliseconds else rate)
        stream.codec_context.time_base = unit
        if prepare:
            prepare(container, stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else index, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
