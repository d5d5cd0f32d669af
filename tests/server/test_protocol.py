"""The Open Inference Protocol, as other people's clients speak it."""

import base64
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from keras_janus.demo.stand_ins import ServerProcess
from keras_janus.wire import protocol
from tests.server.support import Caller, message

DOCS = Path(__file__).parents[2] / "docs" / "server.md"


@pytest.fixture
def client(url):
    with triton.InferenceServerClient(url.removeprefix("http://")) as opened:
        yield opened


def inputs(name, data):
    tensor = triton.InferInput(name, [1], "BYTES")
    tensor.set_data_from_numpy(np.array([data], object))
    return [tensor]


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("vit")
    assert client.is_model_ready("vit", "1")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    model = client.get_model_metadata("vit")
    assert {(i["name"], i["datatype"]) for i in model["inputs"]} == {
        ("packet", "BYTES"),
        ("image", "BYTES"),
    }
    assert model["outputs"] == [{"name": "logits", "datatype": "FP32", "shape": [1, 7]}]


@pytest.mark.parametrize("binary", [None, True, False])
def test_an_image_runs_unpruned(client, photo, photo_logits, binary):
    outputs = None if binary is None else [triton.InferRequestedOutput("logits", binary)]
    result = client.infer("vit", inputs("image", photo.read_bytes()), "1", outputs, "frame-7")
    np.testing.assert_allclose(result.as_numpy("logits"), photo_logits, atol=1e-4)
    assert result.get_response()["id"] == "frame-7"
    assert ("data" in result.get_output("logits")) == (binary is False)


def test_a_packet_is_finished(client, cut_frames):
    for packet, logits in (cut_frames[1][3], cut_frames[2][4]):
        result = client.infer("vit", inputs("packet", packet), timeout=60_000_000)
        np.testing.assert_allclose(result.as_numpy("logits")[0], logits, atol=1e-4)


def test_tritonclient_shows_the_cause_of_a_refusal(client, packet):
    with pytest.raises(InferenceServerException, match="Not a Janus packet"):
        client.infer("vit", inputs("packet", b"hello"))
    wish = triton.InferRequestedOutput("logits", class_count=3)
    with pytest.raises(InferenceServerException, match="classification"):
        client.infer("vit", inputs("packet", packet), outputs=[wish])


def test_plain_json_carries_base64(url, packet, assert_right):
    entry = {"name": "packet", "datatype": "BYTES", "shape": [1]}
    body = json.dumps({"inputs": [{**entry, "data": [base64.b64encode(packet).decode()]}]})
    reply = Caller(url).post(body, {})
    assert_right(reply)
    assert reply.headers.get_all("Content-Type") == ["application/json"]


def test_a_reply_carries_its_requests_id(url, cut_frames):
    packet, logits = cut_frames[1][0]
    reply = Caller(url).post(
        *protocol.write_request(protocol.InferRequest("packet", packet, id="7"))
    )
    answer = protocol.read_response(reply.body, reply.headers[protocol.HEADER_LENGTH], 7)
    assert answer.id == "7"
    np.testing.assert_allclose(answer.logits, logits, atol=1e-4)


def run_documented(language, marker, program, url, photo, folder):
    blocks = re.findall(rf"```{language}\n(.*?)```", DOCS.read_text(), re.DOTALL)
    (code,) = [block for block in blocks if marker in block]
    assert "127.0.0.1:8000" in code
    code = code.replace("127.0.0.1:8000", url.removeprefix("http://"))
    shutil.copy(photo, folder / "cat.jpg")
    done = subprocess.run([program, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_documented_curl_call(url, photo, photo_logits, tmp_path):
    printed = run_documented("sh", "curl", "sh", url, photo, tmp_path)
    np.testing.assert_allclose([json.loads(printed)["outputs"][0]["data"]], photo_logits, atol=1e-4)


def test_the_documented_tritonclient_call(url, photo, photo_logits, tmp_path):
    printed = run_documented("python", "tritonclient", sys.executable, url, photo, tmp_path)
    assert int(printed) == photo_logits.argmax()


def test_keras_under_another_name_answers_concurrent_frames(tiny_bundle, cut_frames):
    flags = "--engine", "keras", "--name", "birds-2"
    with ServerProcess(tiny_bundle, *flags) as server:
        frames = [*cut_frames[1], *cut_frames[2]]
        route = "/v2/models/birds-2/infer"
        callers = [Caller(server.url).start(*message(packet), route) for packet, _ in frames]
        for caller, (_, logits) in zip(callers, frames, strict=True):
            np.testing.assert_allclose(caller.reply().logits, logits, atol=1e-4)
        assert callers[0].get("/v2/models/vit").status == 404
        assert callers[0].get("/janus/v1/info").json["profile"]["engine"].startswith("keras")
