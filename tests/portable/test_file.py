"""The portable file against Keras, TensorFlow's own checks, and its rules."""

import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from tensorflow.lite.python.convert import mlir_sparsify

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.defaults import resolve_schedule
from keras_janus.export import checks, portable_graph
from keras_janus.export.litert_writer import pack
from keras_janus.export.tflite import runner
from keras_janus.models.parts import parts_of
from tests.cli.support import invoke
from tests.conftest import DATA
from tests.export.test_runtimes import BUILT, CHECKPOINTS, build
from tests.portable import rules
from tests.portable.float16 import half_runner
from tests.portable.support import described, keras_outputs, noise

FAMILIES = [name for name in (*CHECKPOINTS, *BUILT) if "videomae" not in name]
WITHOUT_XNNPACK = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


@pytest.fixture
def export(tmp_path):
    return lambda model, quantize=None: kj.export_tflite(
        model, tmp_path / "model.tflite", quantize, portable=True
    )


@pytest.fixture(scope="module")
def pruned(tiny_model, tmp_path_factory):
    model, folder = kj.prune(tiny_model, cost=0.7), tmp_path_factory.mktemp("portable")
    return model, {
        quantize: kj.export_tflite(model, folder / f"{quantize}.tflite", quantize, portable=True)
        for quantize in (None, "float16", "int8")
    }


def small(channels=3, **arguments):
    keras.utils.set_random_seed(0)
    return kj.ViT((8, 12, channels), 4, 1, 1, 8, **{"num_classes": 3, **arguments})


def versions(content):
    return {(rules.operator_name(x), x.version) for x in rules.read_model(content).operatorCodes}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_equals_keras_and_suits_the_gpu_delegate(name, export, capsys, caplog):
    model = build(name)
    if model.pooling != "flatten":
        rest = [0] * (model.num_layers - 2)
        model = kj.prune(model, schedule=kj.Schedule([*rest, 4, 2], [*rest, 2, 0], "weighted"))
    content, pixels = export(model).read_bytes(), noise(model, 1)
    ((output, got),) = runner(content)(pixels).items()
    assert output == ("embedding" if model.output_kind == "embedding" else "scores")
    logits = np.asarray(model(model.preprocessing.normalize(pixels[None])))
    if output == "scores":
        logits = getattr(keras.activations, model.output_kind)(logits)
    np.testing.assert_allclose(got, logits, atol=1e-4)
    tf.lite.experimental.Analyzer.analyze(model_content=content, gpu_compatibility=True)
    assert "looks compatible with GPU delegate" in capsys.readouterr().out
    assert "float16 arithmetic" not in caplog.text
    rules.check_portable(content)
    plain = export(kj.prune(model, alpha=0)).read_bytes()  # Rounding may choose other merges.
    (exact,), (half,) = (run(plain)(pixels).values() for run in (runner, half_runner))
    assert checks.relative_error(half, exact) < 0.05


@pytest.mark.parametrize(
    ("name", "point", "alpha"),
    [("vit", 2, 0.6), ("vit", 4, 0), ("dinov3", 1, 0), ("dinov3", 2, 0.5)],
)
def test_an_edge_half_gives_what_keras_gives(name, point, alpha, export):
    model = build(name)
    edge, pixels = kj.split(model, point, alpha)[0], noise(model)
    content, wanted = export(edge).read_bytes(), edge(model.preprocessing.normalize(pixels[None]))
    rules.check_portable(content)
    for options in ({}, {"experimental_op_resolver_type": WITHOUT_XNNPACK}):
        got = runner(content, **options)(pixels)
        assert got.keys() == wanted.keys()
        for key, values in got.items():
            np.testing.assert_allclose(values, wanted[key], atol=1e-4, strict=True)


@pytest.mark.parametrize("pruning", [{"alpha": 0}, {"alpha": 0.6}, {"cost": 0.7}])
def test_an_edge_half_names_its_model_and_plan(tiny_model, tiny_bundle, export, pruning):
    manifest, schedule = (
        BundleFolder.open(tiny_bundle).manifest,
        kj.prune(tiny_model, **pruning).schedule,
    )
    found = described(export(kj.split(tiny_model, 1, **pruning)[0]))
    assert (found["model_hash"], found["point"]) == (manifest.model_hash, 1)
    assert kj.Schedule(**found["schedule"]) == schedule
    asked = {"alpha": None, "schedule": None, **found["pruning"]}
    assert resolve_schedule(manifest.geometry, default=manifest.schedule, **asked) == schedule


@pytest.mark.parametrize(("quantize", "kind"), [("float16", "FLOAT16"), ("int8", "INT8")])
def test_smaller_weights_and_float16_arithmetic_keep_the_scores(pruned, photos, quantize, kind):
    model, paths = pruned
    content = paths[quantize].read_bytes()
    rules.check_portable(content)
    tensors = rules.read_model(content).subgraphs[0].tensors
    stored = sum(np.prod(x.shape) for x in tensors if x.type == getattr(schema.TensorType, kind))
    assert stored == sum(np.prod(x.shape) for x in model.weights if x.name == "kernel")
    images = [model.preprocessing.pixels(path) for path in sorted(photos.iterdir())[:5]]
    wanted = [keras_outputs(model, image) for image in images]
    for run in (runner(content), half_runner(content)):
        errors = np.abs([run(image)["scores"][0] for image in images] - np.array(wanted))
        assert 0 < np.median(errors.max(axis=1)) < 0.03


def test_versions_are_those_that_tensorflow_computes(pruned, export):
    # This pass writes the file anew. It stores the merging's constants sparsely, in version 8.
    for path in pruned[1].values():
        ours, theirs = versions(content := path.read_bytes()), versions(mlir_sparsify(content))
        assert theirs - ours <= {("DENSIFY", 1), ("FULLY_CONNECTED", 8)}
        assert ours - theirs <= {("FULLY_CONNECTED", 5)}
    content = export(small()).read_bytes()
    assert versions(mlir_sparsify(content)) - {("DENSIFY", 1)} == versions(content)


def test_activations_in_the_thousands_survive_float16(export, caplog, monkeypatch):
    model = small()
    table = parts_of(model).embedding.positions
    table.assign(np.random.default_rng(0).normal(0, 2000, table.shape))
    got = half_runner(export(model).read_bytes())(noise(model))["scores"][0]
    np.testing.assert_allclose(got, keras_outputs(model, noise(model)), atol=5e-3)
    assert "float16 arithmetic" not in caplog.text
    table.assign(table * 100)
    export(model)
    assert "On a GPU, ask for float32" in caplog.text
    # The usual form of a layer norm is what the emulation must catch.
    caplog.clear()
    table.assign(table / 100)
    monkeypatch.setattr(
        portable_graph,
        "_over_root",
        lambda x, how, e: x * ((x * x).reduce(how, -1) + e).apply("rsqrt"),
    )
    wrong = half_runner(export(model).read_bytes())(noise(model))["scores"][0]
    assert not np.allclose(wrong, got, atol=5e-3)
    assert "On a GPU, ask for float32" in caplog.text


def test_a_grey_model_takes_rgb_too(export):
    model = small(channels=1, dtype="mixed_bfloat16")
    plain = small(channels=1)
    plain.set_weights(model.get_weights())
    got = runner(export(model).read_bytes())(noise(model))["scores"][0]
    np.testing.assert_allclose(got, keras_outputs(plain, noise(model)), atol=5e-3)


def test_each_label_keeps_its_line(export):
    labels = ["two\nlines", "", "caffè ☕"]
    path = export(small(labels=labels))
    assert zipfile.ZipFile(path).read("labels.txt").decode() == "two lines\n\ncaffè ☕\n"
    assert described(path)["labels"] == labels
    assert path.read_bytes() == export(small(labels=labels)).read_bytes()


def computed(model):
    return model.subgraphs[0].tensors[model.subgraphs[0].outputs[0]]


@pytest.mark.parametrize(
    ("part", "field", "value", "message"),
    [
        (computed, "shape", [1, 1, 1, 1, 7], "rank 5"),
        (computed, "shape", [7, 1], "batch is not 1"),
        (computed, "shapeSignature", [-1, 7], "not static"),
        (computed, "type", schema.TensorType.INT64, "computed tensor is INT64"),
        (lambda m: m.operatorCodes[0], "builtinCode", schema.BuiltinOperator.CUMSUM, "CUMSUM"),
        (lambda m: m.subgraphs[0].operators[1], "inputs", [0, 0], "reads one tensor twice"),
        (lambda m: m.operatorCodes[0], "version", 2, "states version 2 and needs 1"),
    ],
)
def test_each_rule_is_checked_in_the_bytes(pruned, part, field, value, message):
    model = rules.read_model(pruned[1][None].read_bytes())
    setattr(part(model), field, value)
    with pytest.raises(ValueError, match=message):
        rules.check_portable(pack(model))


def test_a_bundles_file_is_not_portable(tiny_bundle):
    with pytest.raises(ValueError, match="subgraphs"):
        rules.check_portable(BundleFolder.open(tiny_bundle).file("edge").read_bytes())


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_wrong_merging_leaves_the_old_file(tiny_model, export, tmp_path, monkeypatch, quantize):
    def doubled(*arguments, merge=portable_graph.merge_tokens):
        carried, sizes = merge(*arguments)
        return carried, sizes * 2

    (tmp_path / "model.tflite").write_bytes(b"old")
    monkeypatch.setattr(portable_graph, "merge_tokens", doubled)
    with pytest.raises(ValueError, match="disagrees with Keras"):
        export(kj.split(tiny_model, 1, 0.6)[0], quantize)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_refusals(tiny_model, export, tmp_path, monkeypatch):
    kj.split(small(), 1)[0].save(tmp_path / "edge.keras")
    for model, quantize, message in [
        (tiny_model, "int4", "quantize='int4'"),
        (kj.split(tiny_model, 0)[0], None, "point=0"),
        (kj.split(tiny_model, 1)[1], None, "one input"),
        (kj.ViT((2, 8, 8, 3), 4, 1, 1, 8), None, "a video model"),
        (small(channels=4), None, r"\(8, 12, 4\)"),
        (keras.saving.load_model(tmp_path / "edge.keras"), None, "`split` it again"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(model, quantize)
    with pytest.raises(ValueError, match="portable=True"):
        kj.export_tflite(tiny_model, tmp_path / "model.tflite", "float16")
    monkeypatch.setattr(checks, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="2 GiB"):
        export(tiny_model)


def test_the_command(tiny_bundle, pruned, tmp_path):
    def run(*flags):
        return invoke(["tflite", str(tiny_bundle), *map(str, flags)])

    out = tmp_path / "new" / "model.tflite"
    assert "whole model, with int8" in run("--out", out, "--cost", 0.7, "--quantize", "int8").stdout
    assert out.read_bytes() == pruned[1]["int8"].read_bytes()
    assert "blocks 1 to 1" in run("--out", out, "--point", 1, "--alpha", 0.6).stdout
    assert described(out)["point"] == 1
    edge = BundleFolder.open(tiny_bundle).file("edge")
    assert "would overwrite" in str(run("--out", edge).exception)
    assert "point=9" in str(run("--out", out, "--point", 9).exception)
    assert "only one of" in str(run("--out", out, "--cost", 0.7, "--alpha", 0.1).exception)


@pytest.mark.real_model
@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--cost", "0.3"], ["--cost", "0.3", "--point", "6"]])
def test_merging_that_ruins_dinov2_is_refused(tmp_path, flags):
    out = tmp_path / "model.tflite"
    done = invoke(["tflite", "facebook/dinov2-small", "--out", str(out), *flags])
    assert "cosine of at least 0.8" in str(done.exception)
    assert not out.exists()


def test_so_is_any_pruning_that_leaves_other_features():
    keras.utils.set_random_seed(0)
    model = kj.ViT((32, 32, 3), 4, 2, 1, 64, pooling="mean")
    table = parts_of(model).embedding.positions
    table.assign(np.random.default_rng(0).normal(0, 100, table.shape))  # Each token is its own.
    checks.check_pruning(model, kj.Schedule([0, 0], [2, 0]))
    with pytest.raises(ValueError, match=r"cosine of at least 0\.8"):
        checks.check_pruning(model, kj.Schedule([0, 0], [60, 0]))


def test_the_docs_list_the_operators():
    page = (Path(__file__).parents[2] / "keras_janus" / "export" / "PORTABLE.md").read_text()
    assert [name for name in rules.OPERATORS if f"`{name}`" not in page] == []


def test_a_file_of_version_1_is_described_as_todays(export):
    stored = DATA / "formats" / "portable-v1.tflite"
    rules.check_portable(stored.read_bytes())
    assert described(stored).keys() == described(export(small())).keys()
