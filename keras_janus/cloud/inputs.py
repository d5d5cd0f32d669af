"""What a request may hold, and how each of its frames becomes the engine's input."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.cloud.limits import decoding_memory
from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.errors import WireError
from keras_janus.core.geometry import Activations, Geometry
from keras_janus.core.schedule import Schedule, capped, token_counts
from keras_janus.media.inputs import decoding_bytes, input_pixels
from keras_janus.runtime.packet import Packets, check_tokens
from keras_janus.runtime.protocol import Call, datatype_of

# As decoded. A JPEG is decoded at down to an eighth of its size, so any phone photo passes.
MAX_IMAGE_PIXELS = 50_000_000
_RESIZING_BYTES_A_PIXEL = 8
_FLOATS = ("FP32", "FP16")
_OF_A_CUT = ("tokens", "sizes", "positions")  # These come together, and any other input alone.

Decoded = tuple[Activations, Schedule]
Decoder = Callable[[], Decoded]


def inputs_of(manifest: Manifest) -> dict[str, tuple[tuple[str, ...], tuple[int, ...]]]:
    """Each input's datatypes, and one frame's shape, with -1 for any length."""
    shape = manifest.image_shape
    return {
        "packet": (("BYTES",), (1,)),
        "image": (("BYTES",), (1,)),
        "pixels": (("UINT8",), (*[-1] * (len(shape) - 1), shape[-1])),
        "images": (_FLOATS, shape),
        "tokens": (_FLOATS, (-1, manifest.geometry.hidden_dim)),
        "sizes": (_FLOATS, (-1,)),
        **({"positions": (_FLOATS, (-1, 2))} if manifest.geometry.rotary else {}),
    }


def frames_of(call: Call, manifest: Manifest) -> tuple[list[Decoder], bool]:
    """The call that decodes each frame, and whether those are slow: one may take a second.

    It checks what can be told at once, and leaves the rest to them.
    """
    given, geometry, kind = call.parameters, manifest.geometry, _check_inputs(call.inputs, manifest)
    batch = call.inputs[kind]
    if kind == "packet":
        if (given.point, given.alpha, given.cost) != (None, None, None):
            raise WireError("A packet holds its own plan: leave out `point`, `alpha` and `cost`")
        return [partial(_packet, manifest, data) for data in batch.flat], False
    schedule = resolve_schedule(geometry, given.alpha, None, manifest.schedule, given.cost)
    if kind == "tokens":
        point = _check_cut(given.point, batch.shape[1], geometry)
        schedule = remaining_schedule(schedule, point, batch.shape[1], geometry)
        rows = zip(*(call.inputs[name] for name in _OF_A_CUT if name in call.inputs), strict=True)
        return [partial(_tokens, geometry, schedule, point, *row) for row in rows], False
    if given.point:
        raise WireError(f"The input {kind!r} is at point 0. Received: point={given.point}")
    if kind == "images":
        return [partial(_normalised, schedule, image) for image in batch], False
    sources = batch.ravel() if kind == "image" else batch
    slow = batch.shape[1:] != manifest.image_shape
    return [partial(_picture, manifest, schedule, source) for source in sources], slow


def _check_inputs(arrays: Mapping[str, np.ndarray], manifest: Manifest) -> str:
    """Returns the name of the main input."""
    known = inputs_of(manifest)
    groups = [[x] for x in known if x not in _OF_A_CUT] + [[x for x in known if x in _OF_A_CUT]]
    group = next((group for group in groups if set(group) == arrays.keys()), None)
    if group is None:
        choices = "; ".join(" with ".join(map(repr, group)) for group in groups)
        raise WireError(f"The inputs must be one of: {choices}. Received: {list(arrays)!r:.200}")
    for name in group:
        (datatypes, wanted), datatype = known[name], datatype_of(arrays[name])
        shape = arrays[name].shape
        fits = len(shape) == 1 + len(wanted) and all(
            length in (-1, given) for length, given in zip(wanted, shape[1:], strict=True)
        )
        if datatype not in datatypes or not (fits or datatype == "BYTES"):
            others = [other for other in known if datatype in known[other][0]]
            raise WireError(
                f"The input {name!r} must be {' or '.join(datatypes)} of shape {[-1, *wanted]}. "
                f"Received: {datatype} of shape {list(shape)}"
                + ("" if name in others else f". {datatype} is for {others}")
            )
    if len({array.shape[:2] for array in arrays.values()}) > 1:
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        raise WireError(f"The inputs must agree in their frames and tokens. Received: {shapes}")
    return group[0]


def _packet(manifest: Manifest, data: bytes) -> Decoded:
    plan, state = Packets(manifest).read(data)
    return state, plan.schedule


def _tokens(geometry: Geometry, schedule: Schedule, point: int, *tensors: np.ndarray) -> Decoded:
    floats = [values.astype(np.float32, copy=False) for values in tensors]
    # Float16 rounds a size above 2048 by up to one part in 2048.
    check_tokens(Activations(point, *floats), int(geometry.num_tokens * 1.001))
    kept = geometry.num_special if geometry.special_only(point) else None
    return Activations(point, *(values[:kept] for values in floats)), schedule


def _normalised(schedule: Schedule, image: np.ndarray) -> Decoded:
    if not np.isfinite(image).all():
        raise WireError("The input 'images' holds non-finite values")
    return Activations(0, image.astype(np.float32, copy=False)), schedule


def _picture(manifest: Manifest, schedule: Schedule, source: bytes | np.ndarray) -> Decoded:
    """A file, or pixels. Those of the model's size are taken to be resized and cropped already."""
    how = manifest.preprocessing, manifest.image_shape, MAX_IMAGE_PIXELS
    if isinstance(source, bytes):
        with decoding_memory.reserve(decoding_bytes(source, *how)):
            source = input_pixels(source, *how)
    elif source.shape != manifest.image_shape:
        with decoding_memory.reserve(_RESIZING_BYTES_A_PIXEL * math.prod(source.shape[-3:-1])):
            source = input_pixels(source, *how)
    return Activations(0, manifest.preprocessing.normalize(source)), schedule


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
