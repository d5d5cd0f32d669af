import json
import re
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.geometry import Activations
from keras_janus.datasets.samples import class_order
from keras_janus.export.tflite import runner
from keras_janus.runtime.registry import open_engine
from tests.workflow.support import colour_logits, colour_network, names

RGB = ["red", "green", "blue"]


def test_a_network_gets_its_own_pixels_and_the_bundles_order(bundle, tuned, colours, paths):
    level = bundle.add(colour_network(), labels=RGB, preprocessing="unit", images=colours)
    assert (level["variant"], level["images"]) == ("colours", 100)
    with kj.Client(bundle) as whole, kj.Client(bundle, cost=0.05) as small:
        answers = [[client.classify(path).logits for path in paths] for client in (whole, small)]
    np.testing.assert_allclose(answers[0], tuned(tuned.preprocess(paths)), atol=1e-4)
    np.testing.assert_allclose(answers[1], list(map(colour_logits, paths)), atol=1e-4)


def test_a_vit_is_reordered_and_runs_on_each_runtime(bundle, paths, cli, tmp_path):
    keras.utils.set_random_seed(1)
    small = kj.ViT((16, 16, 3), 8, 1, 2, 8, labels=["Green", "red", "BLUE"])
    head = small.get_layer("head").classifier
    head.set_weights([np.random.default_rng(0).normal(size=x.shape) for x in head.get_weights()])
    small.save(tmp_path / "My Small.keras")
    cli(
        "add",
        bundle.export(runtime="onnx").__fspath__(),
        tmp_path / "My Small.keras",
        "--device-out",
        tmp_path / "d",
    )
    wanted = np.asarray(small(small.preprocess(paths[0])))[0, [2, 0, 1]]
    for runtime in ("litert", "onnx"):
        with kj.Client(tmp_path / "d", cost=0.05, runtime=runtime) as client:
            result = client.classify(paths[0])
        assert result.plan.variant == "my_small"
        np.testing.assert_allclose(result.logits, wanted, atol=1e-4)
    assert str(tmp_path) not in json.dumps(bundle.info())


def test_a_quantised_vit_is_reordered(bundle, paths):
    keras.utils.set_random_seed(1)
    small = kj.ViT((16, 16, 3), 8, 1, 2, 8, labels=["green", "red", "blue"])
    head = small.get_layer("head").classifier
    head.set_weights([np.random.default_rng(0).normal(size=x.shape) for x in head.get_weights()])
    wanted = np.asarray(small(small.preprocess(paths[0])))[0, [2, 0, 1]]
    head.quantize("int8")
    bundle.add(small)
    with kj.Client(bundle, cost=0.05) as client:
        np.testing.assert_allclose(client.classify(paths[0]).logits, wanted, atol=0.05)


def test_a_short_name_serves_while_it_is_one_networks(bundle, cli, tmp_path):
    def add(name):
        colour_network().save(tmp_path / f"{name}.keras")
        bundle.add(tmp_path / f"{name}.keras", labels=RGB, preprocessing="unit")

    def shown():
        return set(re.findall(r"(?m)^tiny_net\w*", cli("info", bundle.__fspath__()).stdout))

    add("tiny_net_one")
    assert shown() == {"tiny_net"}
    add("tiny_net_two")
    assert shown() == {"tiny_net_one", "tiny_net_two"}
    with pytest.raises(ValueError, match=r"tiny_net_two.*variant='tiny_net'"):
        bundle.remove("tiny_net")
    bundle.remove("tiny_net_one")
    bundle.remove("tiny_net")
    assert shown() == set()


def test_a_wrong_order_is_refused_by_add_and_by_calibrate(bundle, colours, caplog):
    wrong = {"labels": ["green", "blue", "red"], "preprocessing": "unit"}
    before = bundle.info()
    with pytest.raises(ValueError, match="another order"):
        bundle.add(colour_network(), images=colours, **wrong)
    assert bundle.info() == before
    bundle.add(colour_network(), **wrong)
    assert "not been tried" in caplog.text
    with pytest.raises(ValueError, match="network colours gives the model's answer for only"):
        bundle.calibrate(colours, max_images=12)
    bundle.add(colour_network(), labels=RGB, preprocessing="unit")
    assert [x["variant"] for x in bundle.info()["networks"]].count("colours") == 1


@pytest.mark.parametrize("variant", ["colours", "24x24"])
def test_a_phone_gets_another_network_and_asks_the_bundles_server(
    cascading, paths, tmp_path, variant
):
    path = cascading.write_tflite(tmp_path / "phone.tflite", variant=variant)
    told, info = json.loads(zipfile.Path(path, "keras_janus.json").read_text()), cascading.info()
    assert (told["model_hash"], told["labels"]) == (info["model_hash"], info["labels"])
    assert told["server"]["fit"]["size"] == [32, 32]
    pixels = Image.open(paths[0]).resize(told["fit"]["size"], Image.Resampling.BILINEAR)
    bundle = BundleFolder.open(cascading)
    network = next(x for x in bundle.manifest.networks if x.name == variant)
    frame = Activations(
        0, network.preprocessing.for_size(pixels.size).normalize(np.asarray(pixels))
    )
    wanted = open_engine(bundle).run(frame, network.schedule, network=variant).values
    scores = runner(path.read_bytes())(np.asarray(pixels))["scores"][0]
    np.testing.assert_allclose(scores, softmax(wanted), atol=1e-4)
    with pytest.raises(ValueError, match="Received: variant='big'"):
        cascading.write_tflite(path, variant="big")


def test_a_file_for_a_cost_holds_the_network_that_a_client_runs(cascading, paths, tmp_path):
    with kj.Client(cascading, cost=0.2) as client:
        result = client.classify(paths[0])
    assert result.plan.variant is not None
    chosen = cascading.write_tflite(tmp_path / "chosen.tflite", cost=0.2)
    named = cascading.write_tflite(tmp_path / "named.tflite", cost=0.2, variant=result.plan.variant)
    assert chosen.read_bytes() == named.read_bytes()


def test_removing_it_leaves_nothing_of_it(cascading, plain, cli, tmp_path):
    bundle = cascading.export(tmp_path / "bundle")
    assert len(list((tmp_path / "bundle").glob("cloud-*.keras"))) == 1
    assert (
        "['colours']. Received: variant='24x24'"
        in cli("remove", tmp_path / "bundle", "24x24", status=1).stderr
    )
    device = bundle.write_device_copy(tmp_path / "device")
    cli("remove", tmp_path / "bundle", "colours", "--device-out", tmp_path / "device")
    assert names(device) == names(bundle)
    info = bundle.info()
    assert names(bundle) == names(kj.Bundle(plain))
    assert info["levels"] == [x for x in cascading.info()["levels"] if x["variant"] != "colours"]
    assert not list((tmp_path / "bundle").glob("*colours*"))


def test_what_cannot_go_first_is_named(bundle, tuned, tiny_model):
    for model, arguments, message in [
        (colour_network(), {"labels": ["red", "green", "pink"], "preprocessing": "unit"}, "'pink'"),
        (colour_network(), {"labels": ["red", "red", "blue"], "preprocessing": "unit"}, "'red'"),
        (colour_network(), {"labels": RGB}, "preprocessing"),
        (tiny_model, {}, "3 classes.*Received: 7"),
        (tuned, {}, "less work"),
    ]:
        with pytest.raises(ValueError, match=message):
            bundle.add(model, **arguments)
    assert not any(name and "x" not in name for name in names(bundle))


def test_classes_that_share_a_name_keep_their_order():
    theirs = ["tench, Tinca tinca", "crane", "maillot", "crane", "maillot, tank suit"]
    assert class_order(["crane", "Tench", "maillot", "crane", "tank_suit"], theirs, 5) == [
        1,
        0,
        2,
        3,
        4,
    ]
    assert class_order(None, theirs, 5) == [0, 1, 2, 3, 4]


def test_a_bundle_opens_without_keras_and_says_what_needs_it(cascading, colours):
    code = """if True:
        import sys, keras_janus as kj
        sys.modules["keras"] = sys.modules["tensorflow"] = None
        bundle = kj.Bundle(sys.argv[1])
        print(len(bundle.evaluate(sys.argv[2], cost=1, mean_cost=0.3)), bundle.info()["labels"])
        bundle.add("timm/mobilenetv3_large_100.ra_in1k")
    """
    done = subprocess.run(
        [sys.executable, "-c", code, cascading, colours], capture_output=True, text=True
    )
    assert done.stdout == "2 ['blue', 'green', 'red']\n"
    assert "`add` needs Keras" in done.stderr
