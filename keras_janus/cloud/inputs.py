"""What a request may hold, and how each of its frames becomes the engine's input."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.cloud.limits import DecodingMemory
from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.errors import WireError
from keras_janus.core.geometry import Activations, Geometry
from keras_janus.core.schedule import Schedule, capped, token_counts
from keras_janus.media.inputs import decoding_bytes, input_pixels
from keras_janus.runtime.packet import Packets
from keras_janus.runtime.protocol import Call, datatype_of

# As decoded. A JPEG is decoded at down to an eighth of its size, so any phone photo passes.
MAX_IMAGE_PIXELS = 50_000_000
_RESIZING_BYTES_A_PIXEL = 8
_FLOATS = ("FP32", "FP16")

Decoded = tuple[Activations, Schedule]


@dataclass(frozen=True)
class Input:
    """`shape` is one frame's, with -1 for any length."""

    datatypes: tuple[str, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class RequestFrames:
    """A request's frames, each as the call that decodes it. A `slow` one may take a second."""

    decoders: list[Callable[[], Decoded]]
    slow: bool


def inputs_of(manifest: Manifest) -> dict[str, Input]:
    return {name: spec for group in _groups(manifest) for name, spec in group.items()}


def frames_of(
    call: Call, manifest: Manifest, packets: Packets, memory: DecodingMemory
) -> RequestFrames:
    """Checks what can be told at once, and leaves the rest to the decoders."""
    given = call.parameters
    geometry, kind = manifest.geometry, _check_inputs(call.inputs, manifest)
    batch = call.inputs[kind]
    if kind == "packet":
        if (given.point, given.alpha, given.cost) != (None, None, None):
            raise WireError("A packet holds its own plan: leave out `point`, `alpha` and `cost`")
        return RequestFrames([partial(_packet, packets, data) for data in batch.flat], slow=False)
    schedule = resolve_schedule(geometry, given.alpha, None, manifest.schedule, given.cost)
    if kind == "tokens":
        point = _check_cut(given.point, batch.shape[1], geometry)
        schedule = remaining_schedule(schedule, point, batch.shape[1], geometry)
        rows = [{name: x[i] for name, x in call.inputs.items()} for i in range(len(batch))]
        return RequestFrames(
            [partial(_tokens, manifest, schedule, point, r) for r in rows], slow=False
        )
    if given.point:
        raise WireError(f"The input {kind!r} is at point 0. Received: point={given.point}")
    if kind == "images":
        return RequestFrames([partial(_normalised, schedule, image) for image in batch], slow=False)
    sources = list(batch.flat if kind == "image" else batch)
    decoders = [partial(_picture, manifest, schedule, memory, source) for source in sources]
    return RequestFrames([*decoders], slow=batch.shape[1:] != manifest.image_shape)


def _groups(manifest: Manifest) -> list[dict[str, Input]]:
    """A request holds one of these, whole."""
    shape = manifest.image_shape
    cut = {
        "tokens": Input(_FLOATS, (-1, manifest.geometry.hidden_dim)),
        "sizes": Input(_FLOATS, (-1,)),
    }
    if manifest.geometry.rotary:
        cut["positions"] = Input(_FLOATS, (-1, 2))
    return [
        {"packet": Input(("BYTES",), (1,))},
        {"image": Input(("BYTES",), (1,))},
        {"pixels": Input(("UINT8",), (*[-1] * (len(shape) - 1), shape[-1]))},
        {"images": Input(_FLOATS, shape)},
        cut,
    ]


def _check_inputs(arrays: Mapping[str, np.ndarray], manifest: Manifest) -> str:
    """Returns the name of the main input."""
    groups = _groups(manifest)
    group = next((group for group in groups if group.keys() == arrays.keys()), None)
    if group is None:
        choices = "; ".join(" with ".join(map(repr, group)) for group in groups)
        raise WireError(f"The inputs must be one of: {choices}. Received: {list(arrays)!r:.200}")
    for name, spec in group.items():
        datatype, shape = datatype_of(arrays[name]), arrays[name].shape
        fits = len(shape) == 1 + len(spec.shape) and all(
            wanted in (-1, length) for wanted, length in zip(spec.shape, shape[1:], strict=True)
        )
        if datatype not in spec.datatypes or not (fits or datatype == "BYTES"):
            others = [n for n, other in inputs_of(manifest).items() if datatype in other.datatypes]
            raise WireError(
                f"The input {name!r} must be {' or '.join(spec.datatypes)} of shape "
                f"{[-1, *spec.shape]}. Received: {datatype} of shape {list(shape)}"
                + ("" if name in others else f". {datatype} is for {others}")
            )
    if len({array.shape[:2] for array in arrays.values()}) > 1:
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        raise WireError(f"The inputs must agree in their frames and tokens. Received: {shapes}")
    return next(iter(group))


def _packet(packets: Packets, data: bytes) -> Decoded:
    plan, state = packets.read(data)
    return state, plan.schedule


def _tokens(
    manifest: Manifest, schedule: Schedule, point: int, frame: Mapping[str, np.ndarray]
) -> Decoded:
    finite = {name: _finite(name, values) for name, values in frame.items()}
    return _cut_state(point, finite, manifest.geometry), schedule


def _normalised(schedule: Schedule, image: np.ndarray) -> Decoded:
    return Activations(0, _finite("images", image)), schedule


def _picture(
    manifest: Manifest, schedule: Schedule, memory: DecodingMemory, source: bytes | np.ndarray
) -> Decoded:
    """A file, or pixels. Those of the model's size are taken to be resized and cropped already."""
    how = manifest.preprocessing, manifest.image_shape, MAX_IMAGE_PIXELS
    if isinstance(source, bytes):
        with memory.reserve(decoding_bytes(source, *how)):
            source = input_pixels(source, *how)
    elif source.shape != manifest.image_shape:
        with memory.reserve(_RESIZING_BYTES_A_PIXEL * math.prod(source.shape[-3:-1])):
            source = input_pixels(source, *how)
    return Activations(0, manifest.preprocessing.normalize(source)), schedule


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise WireError(f"The input {name!r} holds non-finite values")
    return values.astype(np.float32, copy=False)


def _check_cut(point: int | None, count: int, geometry: Geometry) -> int:
    """Returns `point`, or raises unless an edge could leave `count` tokens there."""
    if point is None or not 1 <= point <= geometry.num_layers:
        raise WireError(
            "Tokens need the parameter `point`, the number of blocks that the edge ran: 1 to "
            f"{geometry.num_layers}. Received: point={point}"
        )
    fewest = geometry.num_special + (0 if geometry.special_only(point) else 1)
    if not fewest <= count <= geometry.num_tokens:
        raise WireError(
            f"This model has {fewest} to {geometry.num_tokens} tokens at point {point}. "
            f"Received: {count}"
        )
    return point


def remaining_schedule(wanted: Schedule, point: int, count: int, geometry: Geometry) -> Schedule:
    """A capped schedule that leaves `count` tokens at `point`, and then follows `wanted`.

    Plain tensors do not tell the edge's own schedule. Each later block removes what `wanted` says,
    but never goes below the tokens that `wanted` leaves there. Otherwise an edge that pruned harder
    would be left with next to none.
    """
    counts = token_counts(wanted, geometry)
    if count == counts[point] or point == geometry.num_layers:
        return wanted
    # The edge's blocks do not run here, so any way of getting to `count` will do.
    merges, drops = [0] * point, [geometry.num_tokens - count] + [0] * (point - 1)
    for block in range(point, geometry.num_layers):
        spare = max(count - counts[block + 1], 0)
        drops.append(min(wanted.drop[block], spare))
        merges.append(min(wanted.merge[block], spare - drops[-1]))
        count -= drops[-1] + merges[-1]
    return capped(Schedule(merges, drops, wanted.method), geometry)


def _cut_state(point: int, frame: Mapping[str, np.ndarray], geometry: Geometry) -> Activations:
    """One frame's finite float32 tensors, as the engines take them."""
    sizes = frame["sizes"]
    # Float16 rounds a size above 2048 by up to one part in 2048.
    if (
        (sizes < 1).any()
        or (sizes % 1).any()
        or sizes.sum(dtype=float) > geometry.num_tokens * 1.001
    ):
        raise WireError(
            "`sizes` must be whole numbers of at least 1 that add up to at most "
            f"{geometry.num_tokens}. Received: smallest {sizes.min():g}, "
            f"sum {sizes.sum(dtype=float):g}"
        )
    if "positions" in frame and np.abs(frame["positions"]).max() > 1:
        raise WireError(
            f"`positions` must be from -1 to 1. Received: {np.abs(frame['positions']).max():g}"
        )
    kept = slice(geometry.num_special if geometry.special_only(point) else None)
    positions = frame["positions"][kept] if "positions" in frame else None
    return Activations(point, frame["tokens"][kept], sizes[kept], positions)
