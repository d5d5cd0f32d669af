"""The protocol's tensors, as JSON values or as binary data. BYTES are arrays of `bytes` objects."""

import base64
import math
import re
import struct
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from keras_janus.core.errors import TooLargeError, WireError

MAX_FRAMES = 64
DTYPES: dict[str, np.dtype] = {
    "BYTES": np.dtype(object),
    "UINT8": np.dtype("u1"),
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
}
_MAX_RANK = 5  # A batch of clips.
_Length = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]


class _Parameters(msgspec.Struct):
    binary_data_size: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Wrapped(msgspec.Struct):
    """TensorFlow Serving's spelling of bytes."""

    b64: str


class Tensor(msgspec.Struct):
    """One of a request's inputs. Its first axis counts the frames."""

    name: str
    datatype: str
    shape: Annotated[tuple[_Length, ...], msgspec.Meta(min_length=1, max_length=_MAX_RANK)]
    parameters: _Parameters | None = None
    data: msgspec.Raw = msgspec.Raw()


def datatype_of(array: np.ndarray) -> str:
    return next(name for name, dtype in DTYPES.items() if array.dtype == dtype)


def read_tensors(tensors: Sequence[Tensor], binary: memoryview) -> dict[str, np.ndarray]:
    """The arrays by name. `binary` holds those that state a binary size, one after another."""
    sizes = [
        tensor.parameters.binary_data_size if tensor.parameters else None for tensor in tensors
    ]
    if (stated := sum(filter(None, sizes))) != len(binary):
        raise WireError(
            f"The inputs' `binary_data_size` add up to {stated}, but {len(binary)} bytes follow "
            "the JSON"
        )
    arrays = {}
    for tensor, size in zip(tensors, sizes, strict=True):
        if tensor.name in arrays:
            raise WireError(f"The input {tensor.name!r:.50} is given twice")
        try:
            _check(tensor)
            values = _from_json(tensor) if size is None else _from_binary(tensor, binary[:size])
        except ValueError as error:
            kind = type(error) if isinstance(error, WireError) else WireError
            raise kind(f"The input {tensor.name!r:.50} is unusable. {error}") from error
        arrays[tensor.name], binary = values.reshape(tensor.shape), binary[size or 0 :]
    return arrays


def write_tensor(name: str, array: np.ndarray, binary: bool) -> tuple[dict[str, Any], bytes]:
    """An output's JSON entry, and its binary data. BYTES must be UTF-8."""
    entry: dict[str, Any] = {"name": name, "datatype": datatype_of(array), "shape": array.shape}
    strings = array.dtype == object
    if not binary:
        values = [value.decode() for value in array.flat] if strings else array.ravel().tolist()
        return {**entry, "data": values}, b""
    data = (
        b"".join(struct.pack("<I", len(value)) + value for value in array.flat)
        if strings
        else array.tobytes()
    )
    return {**entry, "parameters": {"binary_data_size": len(data)}}, data


def _check(tensor: Tensor) -> None:
    if tensor.datatype not in DTYPES:
        raise WireError(
            f"The datatype must be in {list(DTYPES)}. Received: {tensor.datatype!r:.50}"
        )
    if tensor.datatype == "BYTES" and tensor.shape[1:] not in ((), (1,)):
        raise WireError(
            f"BYTES must have the shape [frames] or [frames, 1]. Received: {list(tensor.shape)}"
        )
    if tensor.shape[0] > MAX_FRAMES:
        raise TooLargeError(
            f"Its first axis counts the frames, and the limit is {MAX_FRAMES}. "
            f"Received: shape {list(tensor.shape)}"
        )


def _from_binary(tensor: Tensor, data: memoryview) -> np.ndarray:
    dtype, count = DTYPES[tensor.datatype], math.prod(tensor.shape)
    if tensor.datatype != "BYTES":
        if len(data) != count * dtype.itemsize:
            raise WireError(
                f"{tensor.datatype} of shape {list(tensor.shape)} takes {count * dtype.itemsize} "
                f"bytes. Received: {len(data)}"
            )
        return np.frombuffer(data, dtype).copy()
    values, end = [], 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        values.append(bytes(data[start:end]))
    if end != len(data):
        raise WireError(
            f"Each value of the shape {list(tensor.shape)} must be a 4-byte length and that many "
            f"bytes. Received: {len(data)} bytes that do not divide so"
        )
    return np.array(values, object)


def _from_json(tensor: Tensor) -> np.ndarray:
    opening = re.match(rb"[\[\s]+", memoryview(tensor.data))
    if not opening:
        raise WireError("It needs a list as `data`, or the parameter `binary_data_size`")
    kind: Any = {"BYTES": str | _Wrapped, "UINT8": _Byte}.get(tensor.datatype, float)
    for _ in range(min(opening[0].count(b"["), len(tensor.shape) + 1)):  # Flat or nested.
        kind = list[kind]
    with np.errstate(over="ignore"):  # The reader refuses what is not finite.
        values = np.array(msgspec.json.decode(tensor.data, type=kind), DTYPES[tensor.datatype])
    if values.size != math.prod(tensor.shape):
        raise WireError(
            f"The shape {list(tensor.shape)} holds {math.prod(tensor.shape)} values. "
            f"Received: {values.size}"
        )
    if tensor.datatype == "BYTES":
        return np.array([_from_base64(value) for value in values.flat], object)
    if values.ndim > 1 and values.shape != tensor.shape[-values.ndim :]:
        raise WireError(
            f"Nested `data` must have the shape {list(tensor.shape)}. "
            f"Received: {list(values.shape)}"
        )
    return values


def _from_base64(value: object) -> bytes:
    text = value.b64 if isinstance(value, _Wrapped) else value
    if not isinstance(text, str):
        raise WireError("Its rows have unequal lengths")
    try:  # `base64` and MIME encoders break their lines.
        return base64.b64decode(text.encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError as error:
        raise WireError(
            f"BYTES given in JSON must be base64: {error}. Received: {text[:30]!r}"
        ) from error
