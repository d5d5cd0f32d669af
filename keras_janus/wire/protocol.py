"""Messages of the Open Inference Protocol (KServe v2) over HTTP, with binary tensors."""

import base64
import json
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_janus.core.errors import TooLargeError, WireError

HEADER_LENGTH = "Inference-Header-Content-Length"
INPUTS = ("packet", "image")
# Our two routes beside the protocol's. Their version is that of the replies' contents.
INFO_ROUTE = "/janus/v1/info"
PROBE_ROUTE = "/janus/v1/probe"
# A query parameter of those two and of the infer route. It picks one of the server's bundles.
MODEL_HASH = "model_hash"
# On every reply, with the server's version. A reply without it may be a proxy's.
SERVER_HEADER = "Keras-Janus"
TOKEN_VARIABLE = "KERAS_JANUS_TOKEN"
# A message has a few dozen. Parsing millions would stall every connection for seconds.
_MAX_JSON_VALUES = 10_000


@dataclass(frozen=True)
class InferRequest:
    """`timeout_ms` runs from the request's arrival. `binary` asks for the logits as raw bytes."""

    input_name: str
    data: bytes
    timeout_ms: float | None = None
    binary: bool = True
    id: str | None = None


class InferResponse(NamedTuple):
    """`id` is that of the request which this answers."""

    logits: np.ndarray
    parameters: dict[str, Any]
    id: str | None


def write_request(request: InferRequest) -> tuple[bytes, dict[str, str]]:
    """The body and the HTTP headers of a binary request."""
    tensor = struct.pack("<I", len(request.data)) + request.data
    parameters: dict[str, Any] = {"binary_data_output": request.binary}
    if request.timeout_ms is not None:
        parameters["timeout"] = max(round(request.timeout_ms * 1000), 1)
    entry = {"name": request.input_name, "shape": [1], "datatype": "BYTES"}
    inputs = [{**entry, "parameters": {"binary_data_size": len(tensor)}}]
    identity = {} if request.id is None else {"id": request.id}
    return _join({**identity, "inputs": inputs, "parameters": parameters}, tensor)


def read_request(body: bytes, header_length: str | None) -> InferRequest:
    """Parses untrusted bytes. Whatever is wrong with them raises a `WireError`."""
    if header_length == "0":  # Triton's raw form, in which the body is the tensor.
        return InferRequest("image", body, binary=False)
    header, tail = _divide(body, header_length)
    try:
        return _request_from(header, tail)
    except (KeyError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise WireError(f"The request does not follow the inference protocol: {error!r}") from error


def write_response(
    request: InferRequest, model_name: str, logits: np.ndarray, parameters: dict[str, Any]
) -> tuple[bytes, dict[str, str]]:
    """The body and the HTTP headers that answer `request` with one frame's logits."""
    output: dict[str, Any] = {"name": "logits", "datatype": "FP32", "shape": [1, len(logits)]}
    header = {"model_name": model_name, "parameters": parameters, "outputs": [output]}
    if request.id is not None:
        header["id"] = request.id
    if not request.binary:
        output["data"] = logits.tolist()
        return json.dumps(header).encode(), {"Content-Type": "application/json"}
    tensor = logits.astype("<f4").tobytes()
    output["parameters"] = {"binary_data_size": len(tensor)}
    return _join(header, tensor)


def read_response(body: bytes, header_length: str | None, num_outputs: int) -> InferResponse:
    """Parses the binary response to one frame."""
    header, tail = _divide(body, header_length)
    if len(tail) != 4 * num_outputs:
        raise WireError(f"The reply has {len(tail)} bytes of logits, not {4 * num_outputs}")
    logits = np.frombuffer(tail, "<f4").copy()
    return InferResponse(logits, header.get("parameters", {}), header.get("id"))


def _join(header: dict[str, Any], tensor: bytes) -> tuple[bytes, dict[str, str]]:
    text = json.dumps(header, separators=(",", ":")).encode()
    return text + tensor, {HEADER_LENGTH: str(len(text))}


def _divide(body: bytes, header_length: str | None) -> tuple[dict[str, Any], bytes]:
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
    if text.lstrip()[:1] in b"{[" and text.count(b",") >= _MAX_JSON_VALUES:
        raise TooLargeError(
            f"The JSON is past the limit of {_MAX_JSON_VALUES} values. Send one BYTES value."
        )
    try:
        header = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise WireError(
            f"The message does not start with valid JSON: {error}. "
            f"To send a file as the whole body, add the header `{HEADER_LENGTH}: 0`."
        ) from error
    if not isinstance(header, dict):
        raise WireError(f"The message must be a JSON object. Received: {type(header).__name__}")
    return header, body[length:]


def _request_from(header: dict[str, Any], tail: bytes) -> InferRequest:
    names = [entry["name"] for entry in header["inputs"]]
    if len(names) != 1 or names[0] not in INPUTS:
        raise WireError(f"Give exactly one input, named one of {INPUTS}. Received: {names!r:.200}")
    entry = header["inputs"][0]
    if entry["datatype"] != "BYTES" or entry["shape"] not in ([1], [1, 1]):
        raise WireError(
            "The input must have datatype BYTES and shape [1]. "
            f"Received: {entry['datatype']!r:.50}, {entry['shape']!r:.50}"
        )
    parameters = header.get("parameters") or {}
    binary = parameters.get("binary_data_output", False)
    for output in header.get("outputs") or []:
        if output["name"] != "logits":
            raise WireError(f"The only output is 'logits'. Received: {output['name']!r:.50}")
        wishes = output.get("parameters") or {}
        if unknown := wishes.keys() - {"binary_data"}:
            raise WireError(f"An output takes only 'binary_data'. Received: {unknown!r:.99}")
        binary = wishes.get("binary_data", binary)
    timeout = parameters.get("timeout") or None
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise WireError(f"`timeout` must be positive microseconds. Received: {timeout!r:.50}")
    identity = None if header.get("id") is None else str(header["id"])
    data = _tensor_bytes(entry, tail)
    return InferRequest(names[0], data, timeout and timeout / 1000, bool(binary), identity)


def _tensor_bytes(entry: dict[str, Any], tail: bytes) -> bytes:
    size = (entry.get("parameters") or {}).get("binary_data_size")
    if size is None:
        text = entry["data"][0]
        try:
            return base64.b64decode(text[0] if isinstance(text, list) else text, validate=True)
        except ValueError as error:
            raise WireError(f"BYTES given in JSON must be base64: {error}") from error
    if size != len(tail) or int.from_bytes(tail[:4], "little") != len(tail) - 4:
        raise WireError(
            f"The binary input must be a 4-byte length and that many bytes, {size!r:.50} in all. "
            f"Received: {len(tail)} bytes"
        )
    return tail[4:]
