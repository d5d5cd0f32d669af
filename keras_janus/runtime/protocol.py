"""The Open Inference Protocol (KServe v2) over HTTP.

First come a device's side and the framing, then tensors, and then the server's side, which reads
any client's request. Tensors are JSON values or binary data. BYTES are arrays of `bytes` objects.
"""

import base64
import math
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from keras_janus.core.errors import TooLargeError, WireError

HEADER_LENGTH = "Inference-Header-Content-Length"
# Our two routes beside the protocol's. Their version is that of the replies' contents.
INFO_ROUTE = "/janus/v1/info"
PROBE_ROUTE = "/janus/v1/probe"
# A query parameter of those two and of the infer route. It picks one of the server's bundles.
MODEL_HASH = "model_hash"
# On every reply, with the server's version. A reply without it may be a proxy's.
SERVER_HEADER = "Keras-Janus"
TOKEN_VARIABLE = "KERAS_JANUS_TOKEN"
# Six ViT-B frames as plain JSON. Parsing holds up every connection, so more must come as binary.
MAX_JSON_VALUES = 1_000_000

T = TypeVar("T")
Message = tuple[bytes, dict[str, str]]  # A body and its HTTP headers.


class InferRequest(NamedTuple):
    """One frame. `timeout_ms` runs from its arrival. `binary` asks for the outputs as raw bytes.

    With `features`, those follow the logits.
    """

    input_name: str
    data: bytes
    timeout_ms: float | None = None
    binary: bool = True
    id: str | None = None
    features: bool = False


class InferResponse(NamedTuple):
    """`id` is that of the request which this answers."""

    logits: np.ndarray
    parameters: dict[str, Any]
    id: str | None
    features: np.ndarray | None = None


class _Response(msgspec.Struct):
    parameters: dict[str, Any] = {}
    id: str | None = None


def write_request(request: InferRequest) -> Message:
    entry, data = write_tensor(request.input_name, np.array([request.data], object), binary=True)
    parameters: dict[str, Any] = {"binary_data_output": request.binary}
    if request.timeout_ms is not None:
        parameters["timeout"] = max(round(request.timeout_ms * 1000), 1)
    outputs = {"outputs": [{"name": "logits"}, {"name": "features"}]} if request.features else {}
    return join({"inputs": [entry], **outputs, "parameters": parameters}, data, request.id)


def read_response(
    body: bytes, header_length: str | None, num_outputs: int, num_features: int = 0
) -> InferResponse:
    """Parses the binary response to one frame. Whatever is wrong with it raises a `WireError`."""
    header, tail = divide(body, header_length, _Response)
    if len(tail) != (wanted := 4 * (num_outputs + num_features)):
        raise WireError(f"The reply has {len(tail)} bytes of outputs, not {wanted}")
    logits, features = np.split(np.frombuffer(tail, "<f4").copy(), [num_outputs])
    return InferResponse(logits, header.parameters, header.id, features if num_features else None)


def join(header: dict[str, Any], tensors: bytes, id: str | None = None) -> Message:
    """A message, from its JSON and its binary tensors."""
    text = msgspec.json.encode(header if id is None else header | {"id": id})
    if not tensors:
        return text, {"Content-Type": "application/json"}
    return text + tensors, {HEADER_LENGTH: str(len(text))}


def divide(body: bytes, header_length: str | None, kind: type[T]) -> tuple[T, memoryview]:
    """A message's JSON, checked against `kind`, and the binary tensors that follow it."""
    try:
        length = len(body) if header_length is None else int(header_length)
    except ValueError:
        length = -1
    if not 0 <= length <= len(body):
        raise WireError(
            f"{HEADER_LENGTH} must be 0 to the body's {len(body)} bytes. "
            f"Received: {header_length!r:.50}"
        )
    text = body[:length]
    if not text.lstrip().startswith(b"{"):
        raise WireError(
            f"The message must start with a JSON object. Received: {text[:20]!r}. "
            f"To send a file as the whole body, add the header `{HEADER_LENGTH}: 0`."
        )
    if text.count(b",") + text.count(b"[") + text.count(b"{") > MAX_JSON_VALUES:
        raise TooLargeError(
            f"The JSON is past the limit of {MAX_JSON_VALUES} values. Send tensors as binary data."
        )
    try:  # Not strict, since many clients can give parameters only as strings.
        return msgspec.json.decode(text, type=kind, strict=False), memoryview(body)[length:]
    except msgspec.ValidationError as error:
        raise WireError(f"The message does not follow the inference protocol: {error}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        advice = f". If binary tensors follow the JSON, give its length as `{HEADER_LENGTH}`."
        raise WireError(
            f"The message is not valid JSON: {error}{advice if header_length is None else ''}"
        ) from error


MAX_FRAMES = 64
DTYPES: dict[str, np.dtype] = {
    "BYTES": np.dtype(object),
    "UINT8": np.dtype("u1"),
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
}
_MAX_RANK = 5  # A batch of clips.
_FEW_TENSORS = msgspec.Meta(max_length=8)
_Length = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]


class _TensorParameters(msgspec.Struct):
    binary_data_size: _Count | None = None


class _Wrapped(msgspec.Struct):
    """TensorFlow Serving's spelling of bytes."""

    b64: str


class Tensor(msgspec.Struct):
    """One of a request's inputs. Its first axis counts the frames."""

    name: str
    datatype: str
    shape: Annotated[tuple[_Length, ...], msgspec.Meta(min_length=1, max_length=_MAX_RANK)]
    parameters: _TensorParameters | None = None
    data: msgspec.Raw = msgspec.Raw()


def datatype_of(array: np.ndarray) -> str:
    return next(name for name, dtype in DTYPES.items() if array.dtype == dtype)


def read_tensors(tensors: Sequence[Tensor], binary: memoryview) -> dict[str, np.ndarray]:
    """The arrays by name. `binary` holds those that state a binary size, one after another."""
    sizes = [x.parameters.binary_data_size if x.parameters else None for x in tensors]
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
            _check_tensor(tensor)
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
    parts = [struct.pack("<I", len(x)) + x for x in array.flat] if strings else [array.tobytes()]
    data = b"".join(parts)
    return {**entry, "parameters": {"binary_data_size": len(data)}}, data


def _check_tensor(tensor: Tensor) -> None:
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


class Parameters(msgspec.Struct, frozen=True):
    """A request's parameters. Clients add others of their own, which are ignored."""

    binary_data_output: bool | None = None
    timeout: float | None = None  # Microseconds; 0 is none.
    point: int | None = None
    alpha: float | None = None
    cost: float | None = None
    model_hash: str | None = None

    def __post_init__(self) -> None:
        if self.timeout and not self.timeout > 0:
            raise ValueError(f"`timeout` must be positive microseconds. Received: {self.timeout}")


class OutputParameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`classification` asks for that many of the best classes, in place of the values."""

    binary_data: bool | None = None
    classification: _Count = 0


class _Output(msgspec.Struct):
    name: str
    parameters: OutputParameters | None = None


class _Request(msgspec.Struct):
    inputs: Annotated[list[Tensor], _FEW_TENSORS]
    outputs: Annotated[list[_Output], _FEW_TENSORS] | None = None
    parameters: Parameters | None = None
    id: str | int | float | None = None


class Call(NamedTuple):
    """A request. With no `outputs`, the server chooses them."""

    inputs: Mapping[str, np.ndarray]
    outputs: Mapping[str, OutputParameters]
    parameters: Parameters
    id: str | None = None


def read_call(body: bytes, header_length: str | None) -> Call:
    """Parses untrusted bytes. Whatever is wrong with them raises a `WireError`."""
    if header_length == "0":  # Triton's raw form, in which the body is the tensor.
        return Call({"image": np.array([body], object)}, {}, Parameters())
    request, binary = divide(body, header_length, _Request)
    return Call(
        read_tensors(request.inputs, binary),
        {output.name: output.parameters or OutputParameters() for output in request.outputs or []},
        request.parameters or Parameters(),
        None if request.id is None else str(request.id),
    )


def write_answer(call: Call, outputs: Mapping[str, np.ndarray], **fields: Any) -> Message:
    """The answer to `call`. `fields` go in the JSON."""
    entries, binary = [], b""
    for name, array in outputs.items():
        wanted = call.outputs.get(name, OutputParameters()).binary_data
        as_binary = call.parameters.binary_data_output if wanted is None else wanted
        entry, data = write_tensor(name, array, bool(as_binary))
        entries.append(entry)
        binary += data
    body, headers = join({**fields, "outputs": entries}, binary, call.id)
    return body, {"Content-Type": "application/octet-stream", **headers}
