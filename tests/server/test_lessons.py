"""A taught bundle's server gives other clients what a device would answer."""

import shutil

import numpy as np
import pytest

import keras_janus as kj
from tests.server.support import Caller, from_cloud, message, tensors
from tests.teaching.conftest import album, embedding_model, originals, tuned  # noqa: F401
from tests.teaching.support import BLACK, answers


@pytest.fixture(params=["embedder", "classifier"])
def bundle(request, originals, tmp_path):  # noqa: F811
    return kj.Bundle(shutil.copytree(originals / request.param, tmp_path / "bundle"))


@pytest.fixture
def fresh(album):  # noqa: F811
    return album / "fresh"


@pytest.fixture
def teach(bundle, album):  # noqa: F811
    return lambda *names: [bundle.teach(album / "taught" / name, label=name) for name in names]


def outputs(url, request):
    reply = Caller(url).post(*request)
    assert reply.status == 200, reply.body
    return {output["name"]: output["data"] for output in reply.json["outputs"]}


def assert_same(got, result):
    np.testing.assert_allclose(got["logits"], result.logits, rtol=1e-3, atol=1e-3)
    assert max(got["scores"]) == pytest.approx(result.top(1)[0]["probability"], abs=1e-3)
    assert (got["label"], got["unknown"]) == ([result.label], [bool(result.unknown)])


def test_files_and_pixels_get_the_taught_classes(bundle, teach, fresh, gated):
    teach("yellow", "white", "red")
    url, results = gated(bundle).url, answers(bundle, fresh)
    for path, result in results.items():
        assert_same(outputs(url, message(path.read_bytes(), "image")), result)
    with kj.Client(bundle) as client:
        assert_same(outputs(url, tensors(pixels=BLACK[None])), junk := client.classify(BLACK))
    assert {junk.unknown, *(x.unknown for x in results.values())} == {True, False}

    best = [{"name": "scores", "parameters": {"classification": 1}}]
    (text,) = outputs(url, tensors(outputs=best, pixels=BLACK[None]))["scores"]
    assert text.split(":")[1:] == [str(junk.index), junk.label]
    told = Caller(url).get("/v2/models/vit").json
    shapes = {x["name"]: x["shape"] for x in told["outputs"]}
    assert shapes["logits"] == shapes["scores"] == [-1, len(junk.logits)]
    assert shapes["label"] == shapes["unknown"] == [-1, 1]
    assert told["parameters"]["labels"][junk.index] == junk.label
    assert [told["parameters"][key] for key in ("output_kind", "lessons", "model")] == [
        "softmax",
        24,
        junk.model,
    ]


def test_a_reload_follows_the_lessons_and_keeps_the_engine(bundle, teach, fresh, gated):
    server, request = gated(bundle), message((fresh / "white/00.png").read_bytes(), "image")
    untaught, engines = outputs(server.url, request), server.catalog.models[0].engines
    teach("yellow", "white")
    assert "is now" in server.catalog.reload()[0][1]
    assert outputs(server.url, request)["label"] == ["white"]
    assert "is still" in server.catalog.reload()[0][1]
    bundle.forget("white")
    server.catalog.reload()
    assert outputs(server.url, request)["label"] != ["white"]
    bundle.forget("yellow")
    server.catalog.reload()
    assert outputs(server.url, request) == untaught
    assert server.catalog.models[0].engines is engines


def test_a_device_applies_its_own_lessons(bundle, teach, fresh, gated, tmp_path):
    device = kj.Bundle(shutil.copytree(bundle, tmp_path / "device"))
    device.teach(fresh / "white", label="snow")
    device.teach(fresh / "yellow", label="sand")
    teach("yellow", "white", "red")
    photo = fresh / "white" / "00.png"
    with kj.Client(device, gated(bundle).url, point=1, codec="float32") as client:
        result = from_cloud(client, photo)
    assert result.label == "snow"
    np.testing.assert_allclose(result.logits, answers(device, fresh)[photo].logits, atol=0.05)
