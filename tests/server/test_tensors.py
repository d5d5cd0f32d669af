"""Plain tensors in, and scores, classes or vectors out. Keras's own halves are the oracle."""

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import keras_janus as kj
from tests.conftest import DATA
from tests.server.support import Caller, altered_bundle, message, tensors


def infer(client, parameters=None, outputs=None, binary=True, **arrays):
    inputs = [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, binary
        )
        for name, x in arrays.items()
    ]
    return client.infer("vit", inputs, outputs=outputs, parameters=parameters)


@pytest.fixture(scope="module")
def files(photos):
    return sorted(photos.iterdir())[:3]


@pytest.fixture(scope="module")
def images(tiny_model, files):
    return tiny_model.preprocess(files)


@pytest.fixture(scope="module")
def logits(tiny_model, images):
    return np.asarray(tiny_model(images))


@pytest.fixture(scope="module")
def halves(tiny_model, images):
    def run(point, **how):
        edge, cloud = kj.split(tiny_model, point, **how)
        cut = edge(images)
        return {name: np.asarray(x) for name, x in cut.items()}, np.asarray(cloud(cut))

    return run


@pytest.mark.parametrize(
    ("point", "how"),
    [(0, {"cost": 0.6}), (1, {}), (1, {"alpha": 0.8}), (2, {"cost": 0.5}), (4, {"cost": 0.5})],
)
def test_the_edges_output_is_finished_as_the_cloud_half_does(triton_client, halves, point, how):
    cut, expected = halves(point, **how)
    numbers = {"point": point, **how}
    for parameters, binary in ((numbers, True), ({k: str(v) for k, v in numbers.items()}, False)):
        result = infer(triton_client, parameters, binary=binary, **cut)
        np.testing.assert_allclose(result.as_numpy("logits"), expected, atol=1e-4)


def test_float16(triton_client, halves):
    cut, expected = halves(3, cost=0.6)
    halved = {name: x.astype(np.float16) for name, x in cut.items()}
    result = infer(triton_client, {"point": 3, "cost": 0.6}, **halved)
    np.testing.assert_allclose(result.as_numpy("logits"), expected, atol=0.01)


@pytest.mark.parametrize(
    ("whole", "parameters"),
    [
        pytest.param([9, 0, 0, 0], {}, id="unpruned from here on"),
        pytest.param([0, 4, 2, 1], {"alpha": 1}, id="the edge pruned less"),
        pytest.param([13, 0, 1, 1], {"alpha": 1}, id="the edge pruned more"),
    ],
)
def test_an_edge_with_a_schedule_of_its_own(triton_client, halves, whole, parameters):
    """An alpha of 1 merges 8, 4, 2 and 1, and so leaves 29, 25, 23 and 22 of the 37 tokens."""
    cut, expected = halves(1, schedule=kj.Schedule(whole))
    result = infer(triton_client, {"point": 1, **parameters}, **cut)
    np.testing.assert_allclose(result.as_numpy("logits"), expected, atol=1e-4)


def test_batches_of_files_packets_and_pixels(triton_client, tiny_model, files, logits, cut_frames):
    requests = [
        {"image": np.array([file.read_bytes() for file in files], object)},
        {"image": np.array([[file.read_bytes()] for file in files], object)},
        {"pixels": np.stack([tiny_model.preprocessing.pixels(file) for file in files])},
        {"pixels": np.stack([np.asarray(Image.open(file)) for file in files])},
    ]
    for request in requests:
        result = infer(triton_client, **request)
        np.testing.assert_allclose(result.as_numpy("logits"), logits, atol=1e-4)
    packets, expected = zip(cut_frames[1][0], cut_frames[2][1], strict=True)
    result = infer(triton_client, packet=np.array(packets, object))
    np.testing.assert_allclose(result.as_numpy("logits"), expected, atol=1e-4)


def test_a_bad_frame_of_a_batch_is_named(triton_client, photo):
    with pytest.raises(InferenceServerException, match=r"Frame 1, .* not an image"):
        infer(triton_client, image=np.array([photo.read_bytes(), b"words"], object))


@pytest.mark.parametrize("binary", [True, False])
def test_the_classification_extension(triton_client, tiny_model, images, logits, binary):
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    outputs = [
        triton.InferRequestedOutput("logits", binary, class_count=3),
        triton.InferRequestedOutput("scores", not binary),
    ]
    result = infer(triton_client, outputs=outputs, images=images)
    np.testing.assert_allclose(result.as_numpy("scores"), shares, atol=1e-4)
    for best, row in zip(result.as_numpy("logits"), shares, strict=True):
        found = [(text.decode() if binary else text).split(":") for text in best]
        order = np.argsort(-row)[:3]
        assert [(int(i), label) for _, i, label in found] == [
            (i, tiny_model.labels[i]) for i in order
        ]
        np.testing.assert_allclose([float(score) for score, *_ in found], row[order], atol=1e-4)


def test_a_sigmoid_model_scores_each_class_alone(gated, tiny_bundle, tmp_path, images, logits):
    url = gated(altered_bundle(tiny_bundle, tmp_path, output_kind="sigmoid", labels=None)).url
    wish = {"name": "scores", "parameters": {"classification": 100}}
    (classes,) = Caller(url).post(*tensors(outputs=[wish], images=images[:1])).json["outputs"]
    found = {int(index): float(score) for score, index in (c.split(":") for c in classes["data"])}
    assert found == pytest.approx(dict(enumerate(1 / (1 + np.exp(-logits[0])))), abs=1e-4)


def test_an_embedding_model_gives_its_vector(gated, tiny_bundle, tmp_path, images, logits, packet):
    url = gated(altered_bundle(tiny_bundle, tmp_path, output_kind="embedding")).url
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        outputs = client.get_model_metadata("vit")["outputs"]
        assert [output["name"] for output in outputs] == ["logits", "embedding"]
        result = infer(client, images=images)
        for name in ("logits", "embedding"):
            np.testing.assert_allclose(result.as_numpy(name), logits, atol=1e-4)
        for name, classes, cause in (
            ("logits", 1, "gives an embedding"),
            ("scores", 0, "'scores'"),
        ):
            wish = triton.InferRequestedOutput(name, class_count=classes)
            with pytest.raises(InferenceServerException, match=cause):
                infer(client, outputs=[wish], images=images)
    assert len(Caller(url).post(*message(packet)).json["outputs"]) == 1


def cut(count=30, width=32, size=1.0, value=0.0, frames=1):
    tokens = np.full((1, count, width), value, np.float32)
    return {"tokens": tokens, "sizes": np.full((frames, count), size, np.float32)}


PIXELS = np.zeros((1, 48, 48, 3), np.uint8)
MISTAKES = {
    "no point": ({}, cut(), "point=None"),
    "point past the end": ({"point": 5}, cut(), "1 to 4. Received: point=5"),
    "point in words": ({"point": "two"}, cut(), "parameters.point"),
    "half a point": ({"point": 1.5}, cut(), "parameters.point"),
    "both levels": ({"point": 1, "alpha": 0.5, "cost": 0.5}, cut(), "only one of"),
    "cost": ({"point": 1, "cost": "nan"}, cut(), "cost=nan"),
    "alpha": ({"point": 1, "alpha": 9}, cut(), "alpha=9"),
    "too many tokens": ({"point": 1}, cut(38), "2 to 37 tokens"),
    "no patch": ({"point": 1}, cut(1), "2 to 37 tokens"),
    "width": ({"point": 1}, cut(width=31), "[1, 30, 31]"),
    "frames differ": ({"point": 1}, cut(frames=2), "must agree"),
    "no sizes": ({"point": 1}, {"tokens": cut()["tokens"]}, "'tokens' with 'sizes'"),
    "size 0": ({"point": 1}, cut(size=0), "smallest 0"),
    "part of a patch": ({"point": 1}, cut(size=1.125), "whole numbers"),
    "too many patches": ({"point": 1}, cut(size=2), "sum 60"),
    "a point for pixels": ({"point": 2}, {"pixels": PIXELS}, "point=2"),
    "channels first": ({}, {"pixels": PIXELS.transpose(0, 3, 1, 2)}, "[1, 3, 48, 48]"),
    "no batch axis": ({}, {"pixels": PIXELS[0]}, "[48, 48, 3]"),
    "raw pixels as images": ({}, {"images": PIXELS}, "UINT8 is for ['pixels']"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistakes_are_named(url, case):
    parameters, arrays, cause = MISTAKES[case]
    reply = Caller(url).post(*tensors(parameters, **arrays))
    assert (reply.status, cause in reply.json["error"]) == (400, True), reply.body


def test_non_finite_values_are_refused(triton_client):
    with pytest.raises(InferenceServerException, match="'tokens' holds non-finite"):
        infer(triton_client, {"point": 1}, **cut(value=np.inf))


def test_rotary_positions_cross_the_cut(gated, tmp_path):
    model = kj.prune(kj.ViT.from_preset(DATA / "checkpoints" / "dinov3"), cost=0.6)
    url = gated(kj.export_bundle(model, tmp_path, quantize=None)).url
    pixels = np.load(DATA / "checkpoints" / "dinov3" / "expected.npz")["pixels"][:1]
    cut = {name: np.asarray(x) for name, x in kj.split(model, 2)[0](pixels).items()}
    assert cut["sizes"].max() > 1
    reply = Caller(url).post(*tensors({"point": 2}, **cut))
    np.testing.assert_allclose(reply.logits, model(pixels)[0], atol=1e-4)
    assert Caller(url).get("/v2/models/vit").json["parameters"]["packet_version"] == 2
    far = Caller(url).post(*tensors({"point": 2}, **cut | {"positions": cut["positions"] * 9}))
    assert "from -1 to 1" in far.json["error"]
    del cut["positions"]
    assert "with 'positions'" in Caller(url).post(*tensors({"point": 2}, **cut)).json["error"]
