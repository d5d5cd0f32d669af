"""Opening an address as PyAV's container."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from keras_janus.media.streams.addresses import Address
from keras_janus.media.streams.hls import HlsFetcher
from keras_janus.media.streams.open_files import OpenFile
from keras_janus.media.video.decoder import VideoError
from keras_janus.media.video.ffmpeg import open_container

# These formats open further URLs, whose certificates FFmpeg would not check.
_PLAYLISTS = {"hls", "dash", "concat", "imf"}


def open_address(
    address: Address, timeout: float, stop: threading.Event
) -> AbstractContextManager[Any]:
    """`timeout` is the longest silence, in seconds, of anything but a pipe."""
    import av

    options = {**address.options, "analyzeduration": "500000"}
    if address.file is not None:
        file = OpenFile(address.file, stop)
        return _open_through(file, file, container_options=options)
    if address.location.startswith("http"):
        formats = {"format_whitelist": ",".join(av.formats_available - _PLAYLISTS)}
        with suppress(av.ArgumentError):  # How FFmpeg refuses a format that is not listed.
            return open_container(
                address.location, container_options=options | formats, timeout=timeout
            )
        fetcher = HlsFetcher(address.name, timeout)
        playlist = fetcher.open(address.location, 0, {})
        playlist.name = address.location  # Where FFmpeg reloads a live one from.
        return _open_through(
            fetcher,
            playlist,
            format="hls",
            # FFmpeg can keep a connection open only if it is one of its own.
            container_options=options | {"http_persistent": "0", "http_multiple": "0"},
            timeout=timeout,
            io_open=fetcher.open,
        )
    return open_container(
        address.location,
        format=address.format,
        container_options=options,
        timeout=None if address.kind == "pipe" else timeout,
    )


@contextmanager
def _open_through(reader: OpenFile | HlsFetcher, source: Any, **arguments: Any) -> Iterator[Any]:
    """A failure of `reader` looks like an end to FFmpeg, and is raised in place of that."""
    import av

    try:
        with open_container(source, **arguments) as container:
            yield container
    except (av.FFmpegError, VideoError):
        if reader.failure is None:
            raise
    if reader.failure is not None:
        raise VideoError(reader.failure)
