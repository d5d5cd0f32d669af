"""An ONNX file's stages on ONNX Runtime. `export/onnx_writer.py` describes the file."""

import io
import json
import os
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from keras_janus.runtime.pages import load_mapped
from keras_janus.runtime.stages import Runner

VERSION = 1
WITHOUT_INT8 = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
_CPU = "CPUExecutionProvider"
# Long enough to span the pruning between two stages. By default the idle threads spin for some
# 60 ms after each frame, on cores that the camera or the bundle's other model needs.
_SPIN_MICROSECONDS = 2000


def release() -> str:
    return _module().__version__


def open_file(path: Path, threads: int, providers: Sequence[str]) -> Runner:
    onnxruntime = _module()
    if missing := set(providers) - set(available := onnxruntime.get_available_providers()):
        raise ValueError(
            f"This ONNX Runtime has the providers {available}. Received: {sorted(missing)}"
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    if providers:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with redirect_stdout(io.StringIO()) as printed:  # Why a provider failed, if one does.
        session, release_pages = load_mapped(
            lambda: onnxruntime.InferenceSession(path, options, list(providers) or [_CPU]), ".bin"
        )
    release_pages()
    if providers:
        _require_providers(session, providers, printed.getvalue())
    described = session.get_modelmeta().custom_metadata_map
    if int(described["version"]) > VERSION:
        raise ValueError(f"{path} has version {described['version']}. Upgrade keras_janus.")
    unused = {entry.name: np.empty(0, np.float32) for entry in session.get_inputs()}
    results = [entry.name for entry in session.get_outputs()]
    stages = {
        name: (unused | {"stage": np.array(number, np.int64)}, outputs)
        for number, (name, (_, outputs)) in enumerate(json.loads(described["stages"]).items())
    }

    def run(stage: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        feed, outputs = stages[stage]
        feed = feed | {name: value.ravel() for name, value in inputs.items()}
        return dict(zip(outputs, session.run(results[: len(outputs)], feed), strict=True))

    return run


def _require_providers(session: Any, providers: Sequence[str], printed: str) -> None:
    """Left to itself, ONNX Runtime goes on with the CPU in each of these cases."""
    if failed := [name for name in providers if name not in session.get_providers()]:
        cause = " ".join(printed.replace("*", "").split()) or "Check its driver and libraries."
        raise ValueError(
            f"Each provider must start, and {failed[0]} did not. {cause} "
            f"Received: providers={list(providers)}"
        )
    if not any(part.ep_name in providers for part in session.get_provider_graph_assignment_info()):
        raise ValueError(
            "A provider must have kernels for this model, and all of it would run on the CPU. "
            f"Received: providers={list(providers)}"
        )
    session.disable_fallback()  # For a failure in a later run.


def _module() -> Any:
    # ONNX Runtime reports its use over the network unless it is told not to, and before it loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime
