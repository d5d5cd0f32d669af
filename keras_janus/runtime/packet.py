"""The packet in which a frame crosses the split. PACKET.md gives its layout."""

import struct
import zlib

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.errors import MismatchError, WireError
from keras_janus.core.geometry import Activations, Geometry
from keras_janus.core.plan import Cut
from keras_janus.core.schedule import METHODS, Schedule, capped, engine_token_counts
from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS

MAGIC = b"JNSP"
# Version 2 adds the tokens' rotary positions, and only a model that has them writes it.
VERSION = 2
# Magic, version, model hash, eight unused bytes, codec name, point, merge method, blocks, tokens.
_HEADER = struct.Struct("<4sH16s8x12sHHHH")


def overhead_bytes(num_layers: int, tokens: int, rotary: bool = False) -> int:
    """A packet's size without its payload."""
    return _HEADER.size + 4 * num_layers + (10 if rotary else 2) * tokens + 4


def version_for(geometry: Geometry) -> int:
    """The version of this model's packets."""
    return 2 if geometry.rotary else 1


def model_hash_of(packet: bytes) -> str:
    """The start of the model's hash, in hex and unchecked."""
    return packet[6:22].hex()


class Packets:
    """Writes and reads the packets of one model."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._model = bytes.fromhex(manifest.model_hash)[:16]

    def write(self, plan: Cut, pixels: np.ndarray, cut: Activations) -> bytes:
        """Packs `pixels` for a plan of point 0, and otherwise the tokens of `cut`."""
        codec, schedule = str(plan.codec), plan.schedule
        if plan.point == 0:
            payload = IMAGE_CODECS[codec].coder.encode(pixels)
        else:
            special = self.manifest.geometry.num_special
            payload = TOKEN_CODECS[codec].coder.encode(cut.values, cut.sizes, special)
        header = _HEADER.pack(
            MAGIC,
            version_for(self.manifest.geometry),
            self._model,
            codec.encode(),
            plan.point,
            METHODS.index(schedule.method),
            len(schedule.merge),
            len(cut.sizes),
        )
        counts = np.concatenate([schedule.merge, schedule.drop, cut.sizes]).astype("<u2")
        places = b"" if cut.positions is None else cut.positions.astype("<f4").tobytes()
        body = b"".join([header, counts.tobytes(), places, payload])
        return body + struct.pack("<I", zlib.crc32(body))

    def read(self, packet: bytes) -> tuple[Cut, Activations]:
        """Unpacks untrusted bytes. Whatever is wrong with them raises a `WireError`."""
        manifest, geometry = self.manifest, self.manifest.geometry
        codec, point, method, count = self._read_header(packet)
        blocks, placed = geometry.num_layers, geometry.rotary and point > 0
        start = overhead_bytes(blocks, count, placed) - 4
        if len(packet) < start + 4:
            raise WireError(f"The packet is truncated: it has only {len(packet)} bytes")
        numbers = np.frombuffer(packet, "<u2", 2 * blocks + count, _HEADER.size)
        merge, drop, sizes = np.split(numbers, [blocks, 2 * blocks])
        plan = Cut(point, Schedule(merge.tolist(), drop.tolist(), method), codec)
        _check_schedule(plan, count, geometry)
        if point == 0:
            pixels = IMAGE_CODECS[codec].coder.decode(packet[start:-4], manifest.image_shape)
            return plan, Activations(0, manifest.preprocessing.normalize(pixels))
        tokens = TOKEN_CODECS[codec].coder.decode(packet[start:-4], count, geometry.hidden_dim)
        places = np.frombuffer(packet[_HEADER.size + numbers.nbytes : start], "<f4").reshape(-1, 2)
        cut = Activations(point, tokens, sizes.astype("f4"), places.copy() if placed else None)
        check_tokens(cut, geometry.num_tokens)
        return plan, cut

    def _read_header(self, packet: bytes) -> tuple[str, int, str, int]:
        """The codec, point, merge method and token count of an undamaged packet for this model."""
        if packet[:4] != MAGIC:
            raise WireError(f"Not a Janus packet: it starts with {packet[:4]!r}, not {MAGIC!r}")
        if len(packet) < _HEADER.size + 4:
            raise WireError(f"The packet is truncated: it has only {len(packet)} bytes")
        _, version, model, name, point, method, blocks, count = _HEADER.unpack_from(packet)
        if not 1 <= version <= VERSION:
            raise WireError(f"Unknown packet version {version}: this reader knows 1 to {VERSION}")
        if zlib.crc32(memoryview(packet)[:-4]) != int.from_bytes(packet[-4:], "little"):
            raise WireError("The packet is corrupt: its checksum does not match")
        if model != self._model:
            raise MismatchError(
                f"The packet's model hash is {model.hex()}, but this model's is {self._model.hex()}"
            )
        depth, own = self.manifest.geometry.num_layers, version_for(self.manifest.geometry)
        if version != own:
            raise WireError(f"This model's packets have version {own}. Received: {version}")
        if point > depth:
            raise WireError(f"The point must be 0 to {depth}. Received: {point}")
        codec = name.rstrip(b"\0").decode("ascii", "replace")
        if codec not in (known := tuple(TOKEN_CODECS if point else IMAGE_CODECS)):
            raise WireError(f"The codec at point {point} must be in {known}. Received: {codec!r}")
        if blocks != depth or method >= len(METHODS):
            raise WireError(
                f"Impossible schedule: {blocks} blocks and merge method {method}, "
                f"for a model of {depth} blocks"
            )
        return codec, point, METHODS[method], count


def _check_schedule(plan: Cut, count: int, geometry: Geometry) -> None:
    if capped(plan.schedule, geometry) != plan.schedule:
        raise WireError(f"Impossible schedule: it removes too many tokens. {plan.schedule}")
    expected = engine_token_counts(plan.schedule, geometry)[plan.point] if plan.point else 0
    if count != expected:
        raise WireError(
            f"Impossible schedule: it leaves {expected} tokens at point {plan.point}, "
            f"but the packet has {count}"
        )


def check_tokens(cut: Activations, most: int) -> None:
    """Raises unless an edge could have sent `cut`, whose tokens stand for at `most` so many."""
    if not np.isfinite(cut.values).all():
        raise WireError("The tensor 'tokens' holds non-finite values")
    smallest, total = cut.sizes.min(), cut.sizes.sum(dtype=float)
    if not (smallest >= 1 and total <= most) or (cut.sizes % 1).any():
        raise WireError(
            f"`sizes` must be whole numbers of at least 1 that add up to at most {most}. "
            f"Received: smallest {smallest:g}, sum {total:g}"
        )
    if cut.positions is not None and not (farthest := np.abs(cut.positions).max()) <= 1:
        raise WireError(f"`positions` must be from -1 to 1. Received: {farthest:g}")
