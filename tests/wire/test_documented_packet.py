"""A reader and a writer that follow docs/formats.md, and use none of the package's code."""

import hashlib
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import zstandard

from keras_janus.bundle.calibration import read_tables
from keras_janus.bundle.folder import BundleFolder
from keras_janus.codecs.quantizer import Quantizer, Transform
from keras_janus.wire.packet import Packets

RELEASED = Path(__file__).parents[1] / "data" / "formats" / "v1"
BUNDLE = BundleFolder.open(RELEASED / "bundle")
MANIFEST = json.loads((RELEASED / "bundle" / "manifest.json").read_text())
Q = {"quant": 0.5, "pca-fine": 0.4, "pca-medium": 0.7, "pca-coarse": 1.2}


class Cursor:
    def __init__(self, data):
        self.rest = data

    def take(self, dtype, *shape):
        values = np.frombuffer(self.rest, dtype, np.prod(shape, dtype=int))
        self.rest = self.rest[values.nbytes :]
        return values.reshape(shape)

    def bands(self, dtype, rows, columns, band):
        widths = [min(band, columns - start) for start in range(0, columns, band)]
        return np.hstack([np.empty((rows, 0), dtype), *(self.take(dtype, rows, w) for w in widths)])


def decode(payload, count, width, special, q, tables=None):
    data = Cursor(zstandard.decompress(payload))
    outliers = data.take("<u4")
    steps, gaps = data.take("<f4", count), data.take("<u4", outliers)
    excesses = data.take("<i4", outliers)
    if tables is None:
        symbols = data.take("i1", count, width)
    else:
        mean, deviations, basis = tables[1], tables[2], tables[3:]
        narrow = (deviations < 2 * q).sum() // 2 * 2
        first, rows = data.take("i1", special, width), count - special
        plain = data.bands("i1", rows, width - narrow, 128)
        pairs = data.bands("u1", rows, narrow // 2, 64).astype(int)
        halves = np.dstack([pairs // 16, pairs % 16]).reshape(rows, narrow) - 7
        symbols = np.vstack([first, np.hstack([plain, halves])])
    assert not data.rest
    numbers = symbols.astype(float).ravel()
    numbers[np.cumsum(gaps, dtype=int)] += excesses
    values = numbers.reshape(count, width) * steps[:, None]
    return values if tables is None else values @ basis.T + mean


def read(packet):
    assert packet[:22] == b"JNSP\x01\x00" + bytes.fromhex(MANIFEST["model_hash"][:32])
    assert packet[-4:] == struct.pack("<I", zlib.crc32(packet[:-4]))
    codec, data = packet[30:42].rstrip(b"\0").decode(), Cursor(packet[42:-4])
    point, _, blocks, count = data.take("<u2", 4).tolist()
    data.take("<u2", 2 * blocks + count)
    tables = None
    if codec.startswith("pca"):
        (file,) = (RELEASED / "bundle").glob("codec-*.npy")
        assert packet[22:30] == hashlib.sha256(file.read_bytes()).digest()[:8]
        (tables,) = [rows for rows in np.load(file) if rows[0, 0] == point]
    geometry = MANIFEST["geometry"]
    return decode(
        data.rest, count, geometry["hidden_dim"], geometry["num_special"], Q[codec], tables
    )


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


@pytest.mark.parametrize("codec", Q)
def test_the_page_reads_the_released_packets(codec):
    stored = np.load(RELEASED / "expected.npz")
    tokens = read(stored[f"packet 1 {codec}"].tobytes())
    np.testing.assert_allclose(tokens, stored[f"values 1 {codec}"], atol=1e-5)


@pytest.mark.parametrize("codec", Q)
def test_the_page_reads_wide_tokens_with_outliers(codec):
    """Wide enough for several bands of each kind."""
    rng, width, q = np.random.default_rng(0), 400, Q[codec]
    tokens = rng.normal(size=(9, width)).astype("f")
    tokens[[0, 0, 4, 8], [0, 77, 301, 399]] = 900, -3000, 500, -700
    tables = transform = None
    if codec != "quant":
        basis = np.linalg.qr(rng.normal(size=(width, width)))[0]
        deviations = np.where(np.arange(width) < 199, 3, 0.3)
        tables = np.vstack([np.ones(width), rng.normal(size=width), deviations, basis]).astype("f")
        transform = Transform(tables[1], tables[3:], tables[2])
    ours = Quantizer(q, 2, transform)
    payload = ours.encode(tokens, np.arange(1, 10, dtype="f"))
    expected = ours.decode(payload, 9, width)
    np.testing.assert_allclose(decode(payload, 9, width, 2, q, tables), expected, atol=1e-2)


def test_a_packet_written_from_the_page_is_read():
    tokens = np.random.default_rng(0).normal(size=(13, 8))
    tokens[[0, 5], [0, 7]] = 40, -25
    sizes = [1] * 10 + [2] * 3
    packet = write(tokens, sizes, 1, merges=[3, 2], drops=[1, 0], step=0.01)
    plan, state = Packets(BUNDLE.manifest, read_tables(BUNDLE)).read(packet)
    assert (plan.point, plan.schedule.merge, plan.schedule.drop) == (1, (3, 2), (1, 0))
    assert state.sizes.tolist() == sizes
    np.testing.assert_allclose(state.values, tokens, atol=0.0051)
