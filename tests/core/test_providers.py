"""A provider that was asked for does the work, or is refused. The CPU never stands in."""

from dataclasses import replace

import numpy as np
import pytest

from keras_janus.bundle.folder import BundleFolder
from keras_janus.runtime.registry import open_engine
from tests.conftest import DATA

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
STORED = DATA / "formats" / "v2"
BUNDLE = BundleFolder.open(STORED / "bundle")


@pytest.fixture
def cuda(monkeypatch):
    """Installs a CUDA that starts or fails, and takes no work. Returns the sessions made."""
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    real, sessions = onnxruntime.InferenceSession, []

    def install(starts):
        def session(path, options, providers):
            sessions.append(made := real(path, options, [CPU]))
            if starts:
                made.get_providers = lambda: [CUDA, CPU]
            else:
                print("*** EP Error ***\nlibcudnn.so is missing")
            return made

        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
        monkeypatch.setattr(onnxruntime, "InferenceSession", session)
        return sessions

    return install


@pytest.mark.parametrize(
    ("starts", "providers", "quantize", "cause"),
    [
        (False, [CUDA], None, f"{CUDA} did not. EP Error libcudnn.so is missing"),
        (False, [CUDA, CPU], None, f"{CUDA} did not"),
        (True, [CUDA], None, "all of it would run on the CPU"),
        (True, [CUDA], "int8", "no kernels for int8.*--quantize none"),
    ],
)
def test_a_provider_that_cannot_work_is_refused(cuda, capsys, starts, providers, quantize, cause):
    cuda(starts)
    bundle = replace(BUNDLE, manifest=replace(BUNDLE.manifest, quantize=quantize))
    with pytest.raises(ValueError, match=cause):
        open_engine(bundle, "onnx", 1, providers)
    assert not capsys.readouterr().out


def test_a_provider_that_works_answers_and_has_no_fallback(cuda):
    sessions, expected, manifest = cuda(True), np.load(STORED / "expected.npz"), BUNDLE.manifest
    engine = open_engine(BUNDLE, "onnx", 1, [CPU])
    logits = engine.run(manifest.model.frame(expected["picture"]), manifest.schedule).values
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
    assert not sessions[0]._enable_fallback
