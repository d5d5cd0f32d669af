"""The server's side of an inference call: any client's request, and the response to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from keras_janus.core.errors import WireError
from keras_janus.wire.protocol import divide, join
from keras_janus.wire.tensors import Tensor, read_tensors, write_tensor

_MAX_TENSORS = 8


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
    classification: int = 0

    def __post_init__(self) -> None:
        if self.classification < 0:
            raise ValueError(f"`classification` is a count. Received: {self.classification}")


class _Output(msgspec.Struct):
    name: str
    parameters: OutputParameters | None = None


class _Request(msgspec.Struct):
    inputs: list[Tensor]
    outputs: list[_Output] | None = None
    parameters: Parameters | None = None
    id: str | int | float | None = None


@dataclass(frozen=True)
class Call:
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
    outputs = request.outputs or []
    if (count := max(len(request.inputs), len(outputs))) > _MAX_TENSORS:
        raise WireError(
            f"A request has at most {_MAX_TENSORS} inputs or outputs. Received: {count}"
        )
    return Call(
        read_tensors(request.inputs, binary),
        {output.name: output.parameters or OutputParameters() for output in outputs},
        request.parameters or Parameters(),
        None if request.id is None else str(request.id),
    )


def write_answer(
    call: Call, outputs: Mapping[str, np.ndarray], **fields: Any
) -> tuple[bytes, dict[str, str]]:
    """The body and the HTTP headers that answer `call`. `fields` go in the JSON."""
    entries, binary = [], b""
    for name, array in outputs.items():
        wanted = call.outputs.get(name, OutputParameters()).binary_data
        as_binary = call.parameters.binary_data_output if wanted is None else wanted
        entry, data = write_tensor(name, array, bool(as_binary))
        entries.append(entry)
        binary += data
    header = {**fields, "outputs": entries, **({} if call.id is None else {"id": call.id})}
    if not binary:
        return msgspec.json.encode(header), {"Content-Type": "application/json"}
    body, headers = join(header, binary)
    return body, {"Content-Type": "application/octet-stream", **headers}
