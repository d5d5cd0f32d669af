"""The comparison with Keras refuses a file that is a little wrong, and no sound one."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import keras_janus as kj
from keras_janus.export import checks, litert_writer
from keras_janus.export.graph import int8_columns
from tests.export.test_runtimes import build

PROBES = checks.probe_images((4, 4, 3))
# Scales that are too large by this give `tiny_model` an error between 0.12 and 0.25.
STRETCH = 1.065


def error_of(export):
    with pytest.raises(ValueError, match="disagrees with Keras") as refusal:
        export()
    return float(str(refusal.value).rpartition("error=")[2])


def stretched(kernel):
    whole, scales = int8_columns(kernel)
    return whole, scales * np.float32(STRETCH)


def test_slightly_wrong_int8_scales_are_refused(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(litert_writer, "int8_columns", stretched)
    path, pruned = tmp_path / "model.tflite", kj.prune(tiny_model, cost=0.7)
    assert error_of(lambda: kj.export_bundle(tiny_model, tmp_path / "bundle")) < 0.25
    assert error_of(lambda: kj.export_tflite(tiny_model, path, "int8", portable=True)) < 0.25
    assert error_of(lambda: kj.export_tflite(pruned, path, "int8", portable=True)) < 0.25
    assert not list(tmp_path.rglob("*.tflite"))


def test_a_converted_files_are_too(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(litert_writer, "int8_columns", stretched)
    edge = kj.split(tiny_model, 2, cost=0.7)[0]
    assert error_of(lambda: kj.export_tflite(edge, tmp_path / "edge.tflite", "int8")) < 0.25


@pytest.mark.parametrize("portable", [False, True])
def test_a_pruned_int8_half_of_dinov3_is_written(tmp_path, portable):
    model = build("dinov3")
    edge = kj.split(model, 2, schedule=kj.Schedule([12, 12] + [0] * (model.num_layers - 2)))[0]
    path = kj.export_tflite(edge, tmp_path / "edge.tflite", "int8", portable=portable)
    (signature,) = Interpreter(model_path=str(path)).get_signature_list().values()
    assert sorted(signature["outputs"]) == ["positions", "sizes", "tokens"]


def cut(probe, order=slice(None), **changes):
    tokens = probe.reshape(1, 6, 8) + 1
    outputs = {"tokens": tokens, "sizes": np.arange(1.0, 7)[None], "positions": tokens[..., :2] / 4}
    return {name: x[:, order] * changes.get(name, 1) for name, x in outputs.items()}


def test_only_rounded_weights_may_change_the_order_of_tokens():
    def backwards(probe):
        return cut(probe, slice(None, None, -1))

    checks.verify(backwards, cut, PROBES, "int8")
    error_of(lambda: checks.verify(backwards, cut, PROBES, None))


@pytest.mark.parametrize("fault", [{"tokens": 1.15}, {"sizes": 2}, {"positions": -1}])
def test_each_output_of_a_half_counts(fault):
    error_of(lambda: checks.verify(lambda probe: cut(probe, **fault), cut, PROBES, "int8"))


def test_other_merges_excuse_no_missing_or_infinite_output():
    def verify(run):
        checks.verify(run, cut, PROBES, "int8", apart=lambda: None)

    verify(lambda probe: cut(probe, tokens=1.5))
    assert error_of(lambda: verify(lambda probe: cut(probe, tokens=np.nan))) == np.inf
    assert error_of(lambda: verify(lambda probe: {"logits": probe})) == np.inf
