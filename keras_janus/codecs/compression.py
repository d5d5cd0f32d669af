"""Byte compressors whose output is bounded before it is made."""

import io
import struct
from collections.abc import Sequence

import ncompress
import zstandard

from keras_janus.core.errors import TooLargeError, WireError

# Quantised tokens hold no repeats, so matching is all but off and only the Huffman stage works.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17, write_content_size=1
)


def zstd_pack(sections: Sequence[bytes]) -> bytes:
    """One zstd frame in which each section gets Huffman tables of its own."""
    stream = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY).compressobj(
        sum(map(len, sections))
    )
    blocks = [
        stream.compress(s) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for s in sections
    ]
    return b"".join([*blocks, stream.flush()])


def zstd_unpack(data: bytes, limit: int) -> bytes:
    try:
        size = zstandard.frame_content_size(data)
        if not 0 <= size <= limit:
            raise _too_large(limit)
        return zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    except (zstandard.ZstdError, struct.error) as error:
        raise WireError(f"The packet's zstd payload is corrupt: {error}") from error


def lzw_pack(data: bytes) -> bytes:
    return ncompress.compress(data)


def lzw_unpack(data: bytes, limit: int) -> bytes:
    pipe = _BoundedPipe(data, limit)
    try:
        ncompress.decompress(pipe, pipe)
    except (ValueError, RuntimeError) as error:
        raise WireError(f"The packet's LZW payload is corrupt: {error}") from error
    if pipe.room < 0:
        raise _too_large(limit)
    return b"".join(pipe.output)


class _BoundedPipe:
    """Ends the input once the output is past its limit. Raising there would abort the process."""

    def __init__(self, data: bytes, limit: int) -> None:
        self._input = io.BytesIO(data)
        self.output: list[bytes] = []
        self.room = limit

    def read(self, size: int = -1) -> bytes:
        return self._input.read(size) if self.room >= 0 else b""

    def write(self, data: bytes) -> int:
        self.room -= len(data)
        if self.room >= 0:
            self.output.append(data)
        return len(data)


def _too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"The payload decompresses past this plan's limit of {limit} bytes")
