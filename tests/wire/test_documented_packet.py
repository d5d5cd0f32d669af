"""A reader and a writer that follow runtime/PACKET.md, and use none of the package's code."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import zstandard

from keras_janus.bundle.folder import BundleFolder
from keras_janus.media.codecs import Quantizer
from keras_janus.runtime.packet import Packets

RELEASED = Path(__file__).parents[1] / "data" / "formats" / "v1"
BUNDLE = BundleFolder.open(RELEASED / "bundle")
MANIFEST = json.loads((RELEASED / "bundle" / "manifest.json").read_text())


class Cursor:
    def __init__(self, data):
        self.rest = data

    def take(self, dtype, *shape):
        values = np.frombuffer(self.rest, dtype, np.prod(shape, dtype=int))
        self.rest = self.rest[values.nbytes :]
        return values.reshape(shape)


def decode(payload, count, width):
    data = Cursor(zstandard.decompress(payload))
    outliers = data.take("<u4")
    steps, gaps = data.take("<f4", count), data.take("<u4", outliers)
    excesses = data.take("<i4", outliers)
    symbols = data.take("i1", count, width)
    assert not data.rest
    numbers = symbols.astype(float).ravel()
    numbers[np.cumsum(gaps, dtype=int)] += excesses
    return numbers.reshape(count, width) * steps[:, None]


def read(packet):
    assert packet[:22] == b"JNSP\x01\x00" + bytes.fromhex(MANIFEST["model_hash"][:32])
    assert packet[-4:] == struct.pack("<I", zlib.crc32(packet[:-4]))
    assert packet[22:42] == bytes(8) + b"quant".ljust(12, b"\0")
    data = Cursor(packet[42:-4])
    _, _, blocks, count = data.take("<u2", 4).tolist()
    data.take("<u2", 2 * blocks + count)
    return decode(data.rest, count, MANIFEST["geometry"]["hidden_dim"])


def write(tokens, sizes, point, merges, drops, step):
    numbers = np.rint(tokens / step).ravel()
    symbols = numbers.clip(-127, 127)
    (places,) = np.nonzero(numbers - symbols)
    parts = [
        np.array([len(places)], "<u4"),
        np.full(len(tokens), step, "<f4"),
        np.diff([0, *places]).astype("<u4"),
        (numbers - symbols)[places].astype("<i4"),
        symbols.astype("i1"),
    ]
    body = b"JNSP\x01\x00" + bytes.fromhex(MANIFEST["model_hash"][:32]) + bytes(8)
    body += b"quant".ljust(12, b"\0")
    body += np.array([point, 0, len(merges), len(tokens), *merges, *drops, *sizes], "<u2").tobytes()
    body += zstandard.compress(b"".join(part.tobytes() for part in parts))
    return body + struct.pack("<I", zlib.crc32(body))


def test_the_page_reads_the_released_packets():
    stored = np.load(RELEASED / "expected.npz")
    tokens = read(stored["packet 1 quant"].tobytes())
    np.testing.assert_allclose(tokens, stored["values 1 quant"], atol=1e-5)


def test_the_page_reads_wide_tokens_with_outliers():
    rng, width = np.random.default_rng(0), 400
    tokens = rng.normal(size=(9, width)).astype("f")
    tokens[[0, 0, 4, 8], [0, 77, 301, 399]] = 900, -3000, 500, -700
    ours = Quantizer(0.5)
    payload = ours.encode(tokens, np.arange(1, 10, dtype="f"), 2)
    expected = ours.decode(payload, 9, width)
    np.testing.assert_allclose(decode(payload, 9, width), expected, atol=1e-2)


def test_a_packet_written_from_the_page_is_read():
    tokens = np.random.default_rng(0).normal(size=(13, 8))
    tokens[[0, 5], [0, 7]] = 40, -25
    sizes = [1] * 10 + [2] * 3
    packet = write(tokens, sizes, 1, merges=[3, 2], drops=[1, 0], step=0.01)
    plan, state = Packets(BUNDLE.manifest).read(packet)
    assert (plan.point, plan.schedule.merge, plan.schedule.drop) == (1, (3, 2), (1, 0))
    assert state.sizes.tolist() == sizes
    np.testing.assert_allclose(state.values, tokens, atol=0.0051)
