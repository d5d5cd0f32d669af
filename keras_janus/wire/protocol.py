"""The Open Inference Protocol (KServe v2) over HTTP: names, framing, and a device's side."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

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


@dataclass(frozen=True)
class InferRequest:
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


def write_request(request: InferRequest) -> tuple[bytes, dict[str, str]]:
    """The body and the HTTP headers of a binary request."""
    tensor = struct.pack("<I", len(request.data)) + request.data
    parameters: dict[str, Any] = {"binary_data_output": request.binary}
    if request.timeout_ms is not None:
        parameters["timeout"] = max(round(request.timeout_ms * 1000), 1)
    entry = {"name": request.input_name, "shape": [1], "datatype": "BYTES"}
    inputs = [{**entry, "parameters": {"binary_data_size": len(tensor)}}]
    identity = {} if request.id is None else {"id": request.id}
    outputs = {"outputs": [{"name": "logits"}, {"name": "features"}]} if request.features else {}
    return join({**identity, "inputs": inputs, **outputs, "parameters": parameters}, tensor)


def read_response(
    body: bytes, header_length: str | None, num_outputs: int, num_features: int = 0
) -> InferResponse:
    """Parses the binary response to one frame. Whatever is wrong with it raises a `WireError`."""
    header, tail = divide(body, header_length, _Response)
    if len(tail) != (wanted := 4 * (num_outputs + num_features)):
        raise WireError(f"The reply has {len(tail)} bytes of outputs, not {wanted}")
    logits, features = np.split(np.frombuffer(tail, "<f4").copy(), [num_outputs])
    return InferResponse(logits, header.parameters, header.id, features if num_features else None)


def join(header: dict[str, Any], tensors: bytes) -> tuple[bytes, dict[str, str]]:
    """A message's body and HTTP headers, from its JSON and its binary tensors."""
    text = msgspec.json.encode(header)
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
