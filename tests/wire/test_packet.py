import io
import struct
import zlib
from dataclasses import replace

import ncompress
import numpy as np
import pytest
from PIL import Image

from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.errors import TooLargeError, WireError
from keras_janus.core.geometry import Activations
from keras_janus.core.plan import Cut
from keras_janus.core.schedule import Schedule
from keras_janus.media import codecs
from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS, Quantizer
from keras_janus.runtime.packet import Packets

SCHEDULE = Schedule([4, 2, 0, 0], [0, 1, 0, 0], "weighted")
RNG = np.random.default_rng(0)
CUT = Activations(2, RNG.normal(size=(30, 32)).astype("f"), np.r_[np.ones(24), [2] * 6].astype("f"))
ROUTES = [(2, codec) for codec in TOKEN_CODECS] + [(0, codec) for codec in IMAGE_CODECS]


@pytest.fixture(scope="module")
def packets(tiny_bundle):
    return Packets(BundleFolder.open(tiny_bundle).manifest)


@pytest.fixture(scope="module")
def write(packets, photo):
    pixels = packets.manifest.preprocessing.pixels(photo)

    def write(point=2, codec="quant", schedule=SCHEDULE, cut=CUT):
        return packets.write(
            Cut(point, schedule, codec), pixels, cut if point else Activations(0, pixels)
        )

    return write


def resealed(packet):
    return bytes(packet[:-4]) + struct.pack("<I", zlib.crc32(packet[:-4]))


@pytest.mark.parametrize(("point", "codec"), ROUTES)
def test_round_trip(packets, write, photo, point, codec):
    plan, state = packets.read(write(point, codec))
    assert plan == Cut(point, SCHEDULE, codec)
    expected = CUT.values if point else packets.manifest.preprocessing.batch(photo)[0]
    error = np.sqrt(np.mean((state.values - expected) ** 2))
    assert (
        error == 0
        if codec in ("lzw", "float32", "webp-exact")
        else 0 < error < (0.45 if point else 0.1)
    )
    np.testing.assert_array_equal(state.sizes, CUT.sizes if point else [])


def test_outliers_do_not_flatten_the_rest():
    tokens = CUT.values.copy()
    tokens[3, 5], tokens[7, 31], tokens[9] = 5000, -900, 0
    quantizer = Quantizer(0.5)
    back = quantizer.decode(quantizer.encode(tokens, CUT.sizes, 1), *tokens.shape)
    assert np.abs(back - tokens).max() < 0.7


@pytest.mark.parametrize(("point", "codec"), ROUTES)
def test_damage_raises_only_wire_errors(packets, write, point, codec):
    rng, good, refused = np.random.default_rng(1), write(point, codec), 0
    for _ in range(80):
        bad = bytearray(good[: rng.integers(8, len(good))] if rng.random() < 0.2 else good)
        reach = len(bad) - 4 if rng.random() < 0.5 else min(len(bad) - 4, 160)
        for index in set(rng.integers(0, reach, rng.integers(1, 4))):
            bad[index] ^= rng.integers(1, 256)
        with pytest.raises(WireError):
            packets.read(bytes(bad))
        try:  # With a fresh checksum the damage reaches the parser and the codec.
            assert np.isfinite(packets.read(resealed(bad))[1].values).all()
        except WireError:
            refused += 1
    assert refused > 20


def test_refusals_name_their_cause(packets, write):
    good = write()
    cases = {
        "version 9": good[:4] + b"\x09" + good[5:],
        "checksum": good[:-1] + bytes([good[-1] ^ 1]),
        "model hash": resealed(good[:6] + bytes(16) + good[22:]),
        "too many tokens": write(schedule=Schedule([30, 0, 0, 0])),
        "leaves 37 tokens": write(schedule=Schedule([0] * 4)),
        "3 blocks": write(schedule=Schedule([0] * 3)),
        "sizes": write(codec="float32", cut=replace(CUT, sizes=CUT.sizes * 0)),
        "non-finite": write(codec="float32", cut=replace(CUT, values=CUT.values + np.inf)),
    }
    for cause, packet in cases.items():
        with pytest.raises(WireError, match=cause):
            packets.read(packet)


@pytest.mark.parametrize("limit", [1000, 10**6 - 1])
def test_decompression_is_bounded(limit):
    with pytest.raises(TooLargeError):
        codecs.lzw_unpack(ncompress.compress(bytes(10**6)), limit)
    with pytest.raises(TooLargeError):
        codecs.zstd_unpack(codecs.zstd_pack([bytes(10**6)]), limit)


PICTURES = [name for name in IMAGE_CODECS if name != "lzw"]


@pytest.mark.parametrize("name", PICTURES)
@pytest.mark.parametrize("shape", [(17, 23, 3), (16, 24, 1), (3, 16, 24, 3)])
def test_a_picture_is_an_ordinary_file_of_its_format(name, shape):
    ramp = np.linspace(40, 200, shape[-2])[:, None] + np.arange(shape[-3])[:, None, None]
    pixels, coder = np.broadcast_to(ramp, shape).astype("u1"), IMAGE_CODECS[name].coder
    payload = coder.encode(pixels)
    with Image.open(io.BytesIO(payload)) as file:
        assert (file.format.lower(), file.size) == (name[:4], (shape[-2], np.prod(shape[:-2])))
    error = np.abs(coder.decode(payload, shape) - pixels.astype(int)).mean()
    assert error == 0 if IMAGE_CODECS[name].lossless else error < 3


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_of_another_size_or_format_is_refused(name):
    coder, pixels = IMAGE_CODECS[name].coder, np.zeros((16, 16, 3), "u1")
    with pytest.raises(WireError, match=r"must be 8 x 8. Received: \(16, 16\)"):
        coder.decode(coder.encode(pixels), (8, 8, 3))
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    with pytest.raises(WireError, match="unusable"):
        coder.decode(png.getvalue(), pixels.shape)


def test_only_a_rotary_model_writes_positions_and_version_2(packets, write):
    geometry = replace(packets.manifest.geometry, rotary=True)
    model = replace(packets.manifest.model, exported=geometry)
    rotary = Packets(replace(packets.manifest, networks=(model,)))
    positions = RNG.uniform(-1, 1, (30, 2)).astype("<f4")

    def placed(positions):
        return rotary.write(Cut(2, SCHEDULE, "quant"), None, replace(CUT, positions=positions))

    plain, packet, sizes_end = write(), placed(positions), 50 + 4 * 4 + 2 * 30
    assert (plain[4], packet[4]) == (1, 2)
    assert packet[6:-4] == plain[6:sizes_end] + positions.tobytes() + plain[sizes_end:-4]
    np.testing.assert_array_equal(rotary.read(packet)[1].positions, positions)
    for reader, bad, cause in [
        (rotary, plain, "have version 2"),
        (packets, packet, "have version 1"),
        (rotary, placed(positions * np.nan), "from -1 to 1"),
        (rotary, resealed(packet[: sizes_end + 20]), "truncated"),
    ]:
        with pytest.raises(WireError, match=cause):
            reader.read(bad)
