"""Telling a video's container from its first bytes."""

import re

HEADER_BYTES = 1024

# MP4's container also holds photos (HEIF, AVIF, Canon raw) and music.
_NOT_VIDEO_BRANDS = (b"hei", b"hev", b"mif", b"msf", b"avif", b"avis", b"crx", b"M4A", b"M4B")
_SIGNATURES = {
    b"\x1a\x45\xdf\xa3": "matroska",
    b"\x00\x00\x01\xba": "mpeg",
    b"\x30\x26\xb2\x75\x8e\x66\xcf\x11": "asf",
    b"FLV\x01": "flv",
}
# Bare streams, which open with a start code and their parameters or a delimiter.
_BARE_STREAMS = {
    "hevc": re.compile(rb"\0{2,3}\x01[\x40\x46]\x01"),
    "h264": re.compile(rb"\0{2,3}\x01[\x27\x47\x67\x09\x06]"),
}
_IMAGE_STARTS = (
    b"GIF8",
    b"BM",
    b"II*",
    b"MM\0",
    b"P5",
    b"P6",
    b"\x89PNG",
    b"\xff\xd8\xff",
    b"RIFF",
)


def container_format(header: bytes) -> str | None:
    """FFmpeg's name for the video container that starts with `header`, if it is one of ours."""
    if header[4:8] == b"ftyp":
        return None if header[8:12].startswith(_NOT_VIDEO_BRANDS) else "mov"
    if header[:1] == b"\0" and header[4:8] in (b"moov", b"mdat", b"wide", b"free"):
        return "mov"
    if header[:4] == b"RIFF" and header[8:12] == b"AVI ":
        return "avi"
    for start, name in _SIGNATURES.items():
        if header.startswith(start):
            return name
    if _is_transport_stream(header):
        return "mpegts"
    return next((name for name, start in _BARE_STREAMS.items() if start.match(header)), None)


def _is_transport_stream(header: bytes) -> bool:
    """Each packet opens with a sync byte, "G". A capture may start inside one."""
    if header.startswith(_IMAGE_STARTS) or header.count(b"G") > 64:
        return False
    return any(header[start::size][:4] == b"GGGG" for size in (188, 192) for start in range(size))
