"""Whatever bytes come, a parser gives a usable value or a `WireError`."""

import contextlib
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from keras_janus.bundle.folder import BundleFolder
from keras_janus.cloud.inputs import remaining_schedule
from keras_janus.core.errors import WireError
from keras_janus.core.geometry import Geometry
from keras_janus.core.schedule import Schedule, capped, token_counts
from keras_janus.runtime import protocol
from keras_janus.runtime.packet import Packets
from keras_janus.runtime.protocol import read_call, write_tensor

RELEASED = Path(__file__).parents[1] / "data" / "formats" / "v1"
BUNDLE = BundleFolder.open(RELEASED / "bundle")
STORED = np.load(RELEASED / "expected.npz")
PACKETS = [STORED[key].tobytes() for key in STORED if key.startswith("packet ")]
quick = settings(max_examples=100, derandomize=True, database=None, deadline=None)

edits = st.lists(
    st.tuples(st.integers(0, 120) | st.integers(0, 2000), st.integers(0, 4), st.binary(max_size=4)),
    min_size=1,
    max_size=3,
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("A=1é\ud800", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("b64"), inner),
    max_leaves=4,
)


def edited(data, changes):
    for place, length, new in changes:
        place %= len(data) + 1
        data = data[:place] + new + data[place + length :]
    return data


@pytest.fixture(scope="module")
def packets():
    return Packets(BUNDLE.manifest)


@quick
@given(st.sampled_from(PACKETS), edits)
def test_an_edited_packet_is_read_or_refused(packets, packet, changes):
    body = edited(packet[:-4], changes)
    with contextlib.suppress(WireError):
        plan, state = packets.read(body + struct.pack("<I", zlib.crc32(body)))
        assert np.isfinite(state.values).all()
        assert state.values.shape == ((len(state.sizes), 8) if plan.point else (16, 16, 3))


@quick
@given(edits)
def test_an_edited_message_is_read_or_refused(changes):
    body, headers = protocol.write_request(protocol.InferRequest("packet", b"data", 5, id="7"))
    body, length = edited(body, changes), headers[protocol.HEADER_LENGTH]
    with contextlib.suppress(WireError):
        assert [x.shape[0] for x in read_call(body, length).inputs.values()] == [1]
    with contextlib.suppress(WireError):
        assert protocol.read_response(body, length, 2).logits.shape == (2,)


@quick
@given(
    st.sampled_from(["BYTES", "UINT8", "FP16"]),
    st.sampled_from(["data", "data", "data", "shape", "parameters", "name"]),
    values,
)
def test_any_json_in_an_input_is_read_or_refused(datatype, field, value):
    data = ["AAAA"] * 2 if datatype == "BYTES" else [1, 2]
    entry = {"name": "x", "datatype": datatype, "shape": [2], "data": data, field: value}
    with contextlib.suppress(WireError):
        (array,) = read_call(json.dumps({"inputs": [entry]}).encode(), None).inputs.values()
        assert array.size == 2


@quick
@given(
    arrays.arrays(
        st.sampled_from(["u1", "<f2", "<f4"]),
        arrays.array_shapes(max_dims=4, max_side=3),
        elements={"allow_nan": False, "allow_infinity": False},
    ),
    st.booleans(),
)
def test_tensors_cross_unchanged(array, binary):
    entry, data = write_tensor("x", array, binary)
    body, headers = protocol.join({"inputs": [entry]}, data)
    received = read_call(body, headers.get(protocol.HEADER_LENGTH)).inputs["x"]
    np.testing.assert_array_equal(received, array, strict=True)


def test_nested_values_in_another_order_are_refused():
    entry = {"name": "x", "datatype": "FP32", "shape": [1, 2, 3], "data": [[[0] * 2] * 3]}
    with pytest.raises(WireError, match=r"Received: \[1, 3, 2\]"):
        read_call(json.dumps({"inputs": [entry]}).encode(), None)


counts = st.lists(st.integers(0, 12), min_size=4, max_size=4)


@quick
@given(counts, counts, st.integers(1, 3), st.integers(0, 2), st.integers(3, 37))
def test_the_remaining_blocks_start_from_the_tokens_sent(merges, drops, point, special, count):
    geometry = Geometry(4, 37, special, 8, 8, True)
    wanted = capped(Schedule(merges, drops), geometry)
    ours = token_counts(remaining_schedule(wanted, point, count, geometry), geometry)[point:]
    theirs = token_counts(wanted, geometry)[point:]
    assert ours[0] == count
    assert all(left >= min(count, floor) for left, floor in zip(ours, theirs, strict=True))
    if count >= theirs[0]:
        assert np.diff(ours).tolist() == np.diff(theirs).tolist()
