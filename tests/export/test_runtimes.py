"""Every runtime against Keras's own pruned and split models."""

import json
import os
import shutil

import keras
import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cloud.keras_stages import keras_engine
from keras_janus.core.files import write_atomically
from keras_janus.core.geometry import Activations
from keras_janus.core.plan import Cut, Level
from keras_janus.core.profile import Line, Profile
from keras_janus.export.checks import probe_images, relative_error
from keras_janus.models.variants import resized
from keras_janus.runtime import profiles
from keras_janus.runtime.packet import Packets
from keras_janus.runtime.profiler import network_lines
from keras_janus.runtime.registry import RUNTIMES, open_engine
from tests.conftest import DATA

CHECKPOINTS = sorted(path.name for path in (DATA / "checkpoints").iterdir())
# What no checkpoint has. All are of 24 x 24 pixels, in patches of 4.
BUILT = {
    "flatten": {"pooling": "flatten", "class_token": False, "pre_logits_dim": [12, 6]}
    | {"pre_logits_activation": "gelu", "mlp_output_activation": True, "head_dim": 12}
    | {"resize_to": (18, 22), "crop_to_patches": True, "layer_scale": True},
    "rotary-mean": {"rotary_base": 50.0, "pooling": "token_and_mean", "normalize_features": True}
    | {"stem_filters": [4], "pre_logits_dim": 5, "pre_logits_activation": "linear"},
}


def build(name):
    if name in CHECKPOINTS:
        return kj.ViT.from_preset(DATA / "checkpoints" / name)
    model, rng = (
        kj.ViT((24, 24, 3), 4, 2, 2, 16, num_classes=3, **BUILT[name]),
        np.random.default_rng(0),
    )
    model.set_weights([w + rng.normal(0, 0.2, w.shape) for w in model.get_weights()])
    return model


def through_a_packet(bundle, edge, cloud, image, schedule, point):
    packets = Packets(bundle.manifest)
    cut = edge.run(Activations(0, image), schedule, point)
    plan, state = packets.read(packets.write(Cut(point, schedule, "float32"), None, cut))
    return cloud.finish([state], plan.schedule)[0].values


@pytest.mark.parametrize("name", [*CHECKPOINTS, *BUILT])
def test_each_family_is_pruned_and_cut_as_in_keras(name, tmp_path):
    model = build(name)
    bundle = BundleFolder.open(kj.export_bundle(model, tmp_path, quantize=None, runtime="onnx"))
    assert bundle.manifest.preprocessing == model.preprocessing
    engines = [open_engine(bundle, runtime) for runtime in RUNTIMES]
    if model.geometry.rotary or model.pooling in ("attention", "flatten"):
        engines.append(keras_engine(bundle))
    # On the first probe, two of VideoMAE's tokens tie, and rounding picks the one to drop.
    depth, image = model.num_layers, probe_images(model.image_shape, 2)[1:]
    if model.pooling != "flatten":
        model = kj.prune(model, schedule=kj.Schedule([3] * depth, [1] * depth, "weighted"))
    expected = keras.ops.convert_to_numpy(model(image))[0]
    for edge, cloud in zip(engines, engines[1:] + engines[:1], strict=True):
        for point in (1, depth):
            logits = through_a_packet(bundle, edge, cloud, image[0], model.schedule, point)
            np.testing.assert_allclose(logits, expected, atol=2e-4, err_msg=f"{edge.name} {point}")


@pytest.fixture(scope="module")
def both(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    return BundleFolder.open(kj.export_bundle(tiny_model, folder, quantize=None, runtime="onnx"))


def test_one_file_and_one_trace_serve_every_plan(tiny_model, both, tiny_expected):
    images, edges = tiny_expected["pixels"], [open_engine(both, name) for name in RUNTIMES]
    engines = [*edges, keras_engine(both)]
    for plan in (
        {"alpha": 0},
        {"alpha": 1.0},
        {"schedule": kj.Schedule([0, 9, 99, 2], [5, 0, 3, 0], "weighted")},
    ):
        pruned = kj.prune(tiny_model, **plan)
        expected, schedule = pruned(images), pruned.schedule
        for point in range(6):
            edge = edges[point % 2]
            cuts = [edge.run(Activations(0, image), schedule, point) for image in images]
            for engine in engines:
                np.testing.assert_allclose(
                    [x.values for x in engine.finish(cuts, schedule)], expected, atol=1e-4
                )


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_lower_resolution_is_the_resized_model(tiny_model, both, runtime):
    name = (variant := both.manifest.networks[1]).name
    smaller = kj.prune(
        resized(tiny_model, variant.image_shape[:2], share=True, sharpen=True), alpha=0.5
    )
    image = probe_images(variant.image_shape, 1)
    got = open_engine(both, runtime).run(Activations(0, image[0]), smaller.schedule, network=name)
    np.testing.assert_allclose(got.values, smaller(image)[0], atol=1e-4)


def test_an_interrupted_run_leaves_the_frame_and_the_engine_usable(both, tiny_expected):
    engine, schedule = open_engine(both), both.manifest.schedule
    answers, frame = iter([False, False, True]), Activations(0, tiny_expected["pixels"][0])
    assert engine.run(frame, schedule, interrupt=lambda: next(answers)) is frame
    logits = engine.run(frame, schedule).values
    np.testing.assert_allclose(logits, tiny_expected["logits"][0], atol=1e-4)


@pytest.mark.parametrize("name", ["siglip", "dinov2-swiglu"])
def test_int8_stays_near_the_float_model(name, tmp_path):
    model = build(name)
    bundle = BundleFolder.open(kj.export_bundle(model, tmp_path, runtime="onnx"))
    stored = np.load(DATA / "checkpoints" / name / "expected.npz")
    frames = [Activations(0, image) for image in stored["pixels"]]
    for runtime in RUNTIMES:
        logits = np.stack(
            [x.values for x in open_engine(bundle, runtime).finish(frames, model.schedule)]
        )
        assert 1e-5 < relative_error(logits, stored["logits"]) < 0.1


def test_an_unknown_provider_is_refused_by_name(both):
    with pytest.raises(ValueError, match=r"CPUExecutionProvider.*Received: \['Abacus'\]"):
        open_engine(both, "onnx", providers=["Abacus"])


def test_the_runtime_with_the_faster_profile_is_taken(both, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_JANUS_CACHE", str(tmp_path))
    paths = {name: profiles.profile_path(both.manifest, name, 1) for name in RUNTIMES}
    for faster in RUNTIMES:
        for name, path in paths.items():
            profile = Profile(name, {"mlp": Line(1 if name == faster else 2)}, {}, {})
            write_atomically(path, json.dumps(profile.to_json()).encode())
        assert profiles.edge_engine(both, threads=1)[0].name == faster
        assert profiles.edge_engine(both, "litert", threads=1)[0].name == "litert"


def test_a_profile_is_kept_apart_for_each_gpu(both, monkeypatch):
    paths = set()
    for gpu in ("Tesla T4", "NVIDIA H100"):
        monkeypatch.setattr(profiles, "_gpus", [gpu].copy)
        paths |= {profiles.profile_path(both.manifest, name, 1) for name in ("keras", "litert")}
    assert sorted(path.name.split("-")[0] for path in paths) == ["keras", "keras", "litert"]


def test_a_rough_profile_covers_the_variants_too(both, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_JANUS_CACHE", str(tmp_path))
    profile, manifest = profiles.edge_engine(both, "litert", 1, rough=True)[1], both.manifest
    assert manifest.networks[1:]
    assert all(profile.level_ms(Level.unmeasured(x)) > 0 for x in manifest.networks)
    assert not profiles.profile_path(manifest, "litert", 1).exists()  # No planner may take it.


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_onnx_weights_lie_in_a_checked_file_that_copies_and_links_keep(link, tmp_path):
    model = kj.ViT((16, 16, 3), 4, 1, 2, 128, num_classes=3)
    kj.export_bundle(model, tmp_path / "full", None, device_out=tmp_path / "copy", runtime="onnx")
    bundle, image = BundleFolder.open(tmp_path / "copy"), probe_images(model.image_shape, 1)
    weights = bundle.file("onnx-weights")
    assert weights.stat().st_size > 0.9 * 4 * model.count_params()
    logits = open_engine(bundle, "onnx").run(Activations(0, image[0]), model.schedule).values
    np.testing.assert_allclose(logits, model(image)[0], atol=1e-4)
    linked = BundleFolder.open(
        shutil.copytree(bundle.folder, tmp_path / "linked", copy_function=link)
    )
    engine = open_engine(linked, "onnx")
    assert np.array_equal(engine.run(Activations(0, image[0]), model.schedule).values, logits)
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(ValueError, match=f"{weights.name} does not match its hash"):
        open_engine(bundle, "onnx")


def test_one_slow_run_does_not_reorder_the_variants(both):
    manifest, stages = both.manifest, {"attend": Line(0, 1), "mlp": Line(0, 2)}
    _, larger, smaller = manifest.networks
    unpruned, profile = manifest.schedule, Profile("", stages, {}, {})
    ms = {x: profile.cumulative_ms(unpruned, x.geometry)[-1] for x in (larger, smaller)}
    runs = [(x, unpruned, slower * ms[x]) for x, slower in [(larger, 2), (larger, 2), (smaller, 9)]]
    lines = network_lines(manifest, stages, runs)
    for network in ms:
        assert lines[f"variant {network}"](network.cost(unpruned)) == pytest.approx(2 * ms[network])
