"""The packet in which a frame crosses the split. docs/formats.md gives its layout."""

import struct
import zlib
from collections.abc import Mapping

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.codecs import registry as codecs
from keras_janus.codecs.quantizer import Transform
from keras_janus.core.activations import Activations
from keras_janus.core.errors import MismatchError, TablesMismatchError, WireError
from keras_janus.core.plan import Plan
from keras_janus.core.schedule import METHODS, Schedule, capped, engine_token_counts
from keras_janus.core.threads import single_blas_thread

MAGIC = b"JNSP"
VERSION = 1
# Magic, version, model hash, tables hash, codec name, point, merge method, blocks, tokens.
_HEADER = struct.Struct("<4sH16s8s12sHHHH")
_NO_TABLES = bytes(8)


def overhead_bytes(num_layers: int, tokens: int) -> int:
    """A packet's size without its payload."""
    return _HEADER.size + 4 * num_layers + 2 * tokens + 4


def hashes_of(packet: bytes) -> tuple[str, str]:
    """The starts of the model's hash and of the tables' hash, in hex and unchecked."""
    model, tables = _HEADER.unpack(packet[: _HEADER.size].ljust(_HEADER.size, b"\0"))[2:4]
    return model.hex(), tables.hex()


class Packets:
    """Writes and reads the packets of one model."""

    def __init__(
        self,
        manifest: Manifest,
        transforms: Mapping[int, Transform] | None = None,
        tables_hash: str | None = None,
    ) -> None:
        self.manifest, self.tables_hash = manifest, tables_hash
        self._model = bytes.fromhex(manifest.model_hash)[:16]
        self._tables = bytes.fromhex(tables_hash)[:8] if tables_hash else _NO_TABLES
        self._tokens = codecs.TokenCodecs(manifest.geometry.num_special, transforms or {})

    def write(self, plan: Plan, pixels: np.ndarray, cut: Activations) -> bytes:
        """Packs `pixels` for a plan of point 0, and otherwise the tokens of `cut`."""
        codec, schedule = str(plan.codec), plan.schedule
        if plan.point == 0:
            payload = codecs.encode_pixels(codec, pixels)
        else:
            with single_blas_thread():
                payload = self._tokens.encode(codec, plan.point, cut.values, cut.sizes)
        header = _HEADER.pack(
            MAGIC,
            VERSION,
            self._model,
            self._tables if codec in codecs.FITTED_STEPS else _NO_TABLES,
            codec.encode(),
            plan.point,
            METHODS.index(schedule.method),
            len(schedule.merge),
            len(cut.sizes),
        )
        counts = np.concatenate([schedule.merge, schedule.drop, cut.sizes]).astype("<u2")
        body = b"".join([header, counts.tobytes(), payload])
        return body + struct.pack("<I", zlib.crc32(body))

    def read(self, packet: bytes) -> tuple[Plan, Activations]:
        """Unpacks untrusted bytes. Whatever is wrong with them raises a `WireError`."""
        plan, sizes, payload = self._parse(packet)
        manifest, codec = self.manifest, str(plan.codec)
        if plan.point == 0:
            pixels = codecs.decode_pixels(codec, payload, manifest.image_shape)
            return plan, Activations(0, manifest.preprocessing.normalize(pixels))
        shape = (len(sizes), manifest.geometry.hidden_dim)
        with single_blas_thread():
            tokens = self._tokens.decode(codec, plan.point, payload, shape)
        if not np.isfinite(tokens).all():
            raise WireError("The packet's tokens hold non-finite values")
        return plan, Activations(plan.point, tokens, sizes)

    def _parse(self, packet: bytes) -> tuple[Plan, np.ndarray, bytes]:
        if packet[:4] != MAGIC:
            raise WireError(f"Not a Janus packet: it starts with {packet[:4]!r}, not {MAGIC!r}")
        if len(packet) < _HEADER.size + 4:
            raise WireError(f"The packet is truncated: it has only {len(packet)} bytes")
        _, version, model, tables, name, point, method, blocks, count = _HEADER.unpack_from(packet)
        if version != VERSION:
            raise WireError(f"Unknown packet version {version}: this reader knows {VERSION}")
        if zlib.crc32(memoryview(packet)[:-4]) != int.from_bytes(packet[-4:], "little"):
            raise WireError("The packet is corrupt: its checksum does not match")
        if model != self._model:
            raise MismatchError(
                f"The packet's model hash is {model.hex()}, but this model's is {self._model.hex()}"
            )
        geometry = self.manifest.geometry
        if point > geometry.num_layers:
            raise WireError(f"The point must be 0 to {geometry.num_layers}. Received: {point}")
        codec = name.rstrip(b"\0").decode("ascii", "replace")
        known = codecs.TOKEN_CODECS if point else codecs.IMAGE_CODECS
        if codec not in known:
            raise WireError(f"The codec at point {point} must be in {known}. Received: {codec!r}")
        if codec in codecs.FITTED_STEPS and tables != self._tables:
            raise TablesMismatchError(
                f"The packet's codec tables are {tables.hex()}, but these are {self._tables.hex()}"
            )
        if blocks != geometry.num_layers or method >= len(METHODS):
            raise WireError(
                f"Impossible schedule: {blocks} blocks and merge method {method}, "
                f"for a model of {geometry.num_layers} blocks"
            )
        start = overhead_bytes(blocks, count) - 4
        if len(packet) < start + 4:
            raise WireError(f"The packet is truncated: it has only {len(packet)} bytes")
        numbers = np.frombuffer(packet, "<u2", 2 * blocks + count, _HEADER.size)
        merge, drop, sizes = np.split(numbers, [blocks, 2 * blocks])
        plan = Plan(point, Schedule(merge.tolist(), drop.tolist(), METHODS[method]), codec)
        self._check_counts(plan, sizes)
        return plan, sizes.astype(np.float32), packet[start:-4]

    def _check_counts(self, plan: Plan, sizes: np.ndarray) -> None:
        geometry = self.manifest.geometry
        if capped(plan.schedule, geometry) != plan.schedule:
            raise WireError(f"Impossible schedule: it removes too many tokens. {plan.schedule}")
        expected = engine_token_counts(plan.schedule, geometry)[plan.point] if plan.point else 0
        if len(sizes) != expected:
            raise WireError(
                f"Impossible schedule: it leaves {expected} tokens at point {plan.point}, "
                f"but the packet has {len(sizes)}"
            )
        if not sizes.all() or sizes.sum() > geometry.num_tokens:
            raise WireError(
                f"Token sizes must be at least 1 and add up to at most {geometry.num_tokens}. "
                f"Received: smallest {sizes.min()}, sum {sizes.sum()}"
            )
