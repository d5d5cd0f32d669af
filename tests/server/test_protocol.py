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

import keras_janus as kj
from keras_janus.cloud.server import ServerProcess
from keras_janus.runtime import protocol
from tests.server.support import Caller, message, tensors

DOCS = Path(__file__).parents[2] / "docs" / "server.md"


def inputs(name, data):
    tensor = triton.InferInput(name, [1], "BYTES")
    tensor.set_data_from_numpy(np.array([data], object))
    return [tensor]


def test_health_and_metadata(triton_client):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    assert triton_client.is_model_ready("vit")
    assert triton_client.is_model_ready("vit", "1")
    assert not triton_client.is_model_ready("other")
    assert "binary_tensor_data" in triton_client.get_server_metadata()["extensions"]
    model = triton_client.get_model_metadata("vit")
    assert model["versions"] == ["1", "2"]
    assert [(i["name"], i["datatype"], i["shape"], i["optional"]) for i in model["inputs"]] == [
        ("packet", "BYTES", [-1, 1], True),
        ("image", "BYTES", [-1, 1], True),
        ("pixels", "UINT8", [-1, -1, -1, 3], True),
        ("images", "FP32", [-1, 48, 48, 3], True),
        ("tokens", "FP32", [-1, -1, 32], True),
        ("sizes", "FP32", [-1, -1], True),
    ]
    assert model["outputs"] == [
        {"name": name, "datatype": "FP32", "shape": [-1, length]}
        for name, length in (("logits", 7), ("scores", 7), ("features", 32))
    ]


def test_the_configuration_agrees_with_the_metadata(triton_client):
    config = triton_client.get_model_config("vit", "2")
    model = triton_client.get_model_metadata("vit", "2")
    assert config["max_batch_size"] == 64
    assert {entry["optional"] for entry in config["input"]} == {True}
    for side in ("input", "output"):
        assert [
            (e["name"], e["data_type"].replace("STRING", "BYTES"), [-1, *e["dims"]])
            for e in config[side]
        ] == [(e["name"], f"TYPE_{e['datatype']}", e["shape"]) for e in model[f"{side}s"]]
    assert config["output"][0]["dims"] == [3]


@pytest.mark.parametrize("binary", [None, True, False])
def test_an_image_runs_unpruned(triton_client, photo, photo_logits, binary):
    outputs = None if binary is None else [triton.InferRequestedOutput("logits", binary)]
    result = triton_client.infer(
        "vit", inputs("image", photo.read_bytes()), "1", outputs, "frame-7"
    )
    np.testing.assert_allclose(result.as_numpy("logits"), photo_logits, atol=1e-4)
    assert result.get_response()["id"] == "frame-7"
    assert ("data" in result.get_output("logits")) == (binary is False)


def test_a_packet_is_finished(triton_client, cut_frames):
    for packet, logits in (cut_frames[1][3], cut_frames[2][4]):
        result = triton_client.infer("vit", inputs("packet", packet), timeout=60_000_000)
        np.testing.assert_allclose(result.as_numpy("logits")[0], logits, atol=1e-4)


def test_tritonclient_shows_the_cause_of_a_refusal(triton_client):
    with pytest.raises(InferenceServerException, match="Not a Janus packet"):
        triton_client.infer("vit", inputs("packet", b"hello"))


@pytest.mark.parametrize(
    "spell",
    [
        pytest.param(lambda data: base64.b64encode(data).decode(), id="one line"),
        pytest.param(lambda data: base64.encodebytes(data).decode(), id="lines"),
        pytest.param(
            lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"), id="MIME"
        ),
        pytest.param(lambda data: {"b64": base64.b64encode(data).decode()}, id="TF Serving"),
        pytest.param(lambda data: [base64.b64encode(data).decode()], id="nested"),
    ],
)
def test_plain_json_carries_base64(url, packet, assert_right, spell):
    entry = {"name": "packet", "datatype": "BYTES", "shape": [1]}
    body = json.dumps({"inputs": [{**entry, "data": [spell(packet)]}]})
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
    printed = run_documented("python", "class_count", sys.executable, url, photo, tmp_path)
    best = [int(line.split(":")[1]) for line in printed.splitlines()]
    assert best == np.argsort(-photo_logits[0])[:3].tolist()


def test_keras_under_another_name_answers_concurrent_frames(
    tiny_model, photos, tiny_bundle, cut_frames
):
    flags = "--engine", "keras", "--name", "birds-2"
    with ServerProcess(tiny_bundle, *flags) as server:
        frames = [*cut_frames[1], *cut_frames[2]]
        route = "/v2/models/birds-2/infer"
        callers = [Caller(server.url).start(*message(packet), route) for packet, _ in frames]
        for caller, (_, logits) in zip(callers, frames, strict=True):
            np.testing.assert_allclose(caller.reply().logits, logits, atol=1e-4)
        images = tiny_model.preprocess(sorted(photos.iterdir())[:3])
        cut = kj.split(tiny_model, 1, alpha=0.5)[0](images)
        request = tensors({"point": 1, "alpha": 0.5}, **{k: np.asarray(x) for k, x in cut.items()})
        expected = np.ravel(kj.prune(tiny_model, 0.5)(images))
        np.testing.assert_allclose(callers[0].post(*request, route).logits, expected, atol=1e-4)
        assert callers[0].get("/v2/models/vit").status == 404
        assert callers[0].get("/janus/v1/info").json["profile"]["engine"].startswith("keras")
