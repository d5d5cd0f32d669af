"""Running a file's named stages on LiteRT or on ONNX Runtime."""

import ctypes
import io
import json
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from keras_janus.core.threads import after_fork
from keras_janus.runtime.engine import Runner


class LiteRTFile:
    """A TFLite file's signatures.

    LiteRT's own signature runner resizes every input and copies every output, at each call.
    """

    def __init__(self, path: Path, threads: int, providers: Sequence[str] = ()) -> None:
        from ai_edge_litert.interpreter import Interpreter

        interpreter, self._release_pages = load_mapped(
            lambda: Interpreter(model_path=str(path), num_threads=threads), path.name
        )
        self._stages = {
            name: _Signature(interpreter.get_signature_runner(name))
            for name in interpreter.get_signature_list()
        }
        self._unused = set(self._stages)

    def __call__(self, stage: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = self._stages[stage].run(inputs)
        if stage in self._unused:
            self._unused.remove(stage)
            self._release_pages()
        return outputs


class _Signature:
    """Its buffers, and so the views of its outputs, move only when the token count changes.

    All of LiteRT's private names that we use are here.
    """

    def __init__(self, runner: Any) -> None:
        self._native, self._graph = runner._interpreter_wrapper, runner._subgraph_index
        self._slots, self._results = runner._inputs, runner._outputs
        self._shapes: list[tuple[int, ...]] = []
        self._views: dict[str, np.ndarray] = {}

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        native, graph, slots = self._native, self._graph, self._slots
        shapes = [value.shape for value in inputs.values()]
        if resized := shapes != self._shapes:
            self._shapes = []
            for name, value in inputs.items():
                native.ResizeInputTensor(slots[name], np.array(value.shape, "i4"), False, graph)
            native.AllocateTensors(graph)
        for name, value in inputs.items():
            native.SetTensor(slots[name], value, graph)
        native.Invoke(graph)
        if resized:
            self._views = {name: native.tensor(native, at, graph) for name, at in self._results}
            self._shapes = shapes
        return self._views


ONNX_VERSION = 1
WITHOUT_INT8 = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
_CPU = "CPUExecutionProvider"
# Long enough to span the pruning between two stages. By default the idle threads spin for some
# 60 ms after each frame, on cores that the camera or the bundle's other model needs.
_SPIN_MICROSECONDS = 2000


def open_onnx(path: Path, threads: int, providers: Sequence[str]) -> Runner:
    """An ONNX file's stages. `export/onnx_writer.py` describes the file."""
    onnxruntime = _onnxruntime()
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
    if int(described["version"]) > ONNX_VERSION:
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


def onnx_release() -> str:
    return _onnxruntime().__version__


def _onnxruntime() -> Any:
    # ONNX Runtime reports its use over the network unless it is told not to, and before it loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


T = TypeVar("T")

_opening = threading.Lock()


def load_mapped(load: Callable[[], T], ending: str) -> tuple[T, Callable[[], None]]:
    """What `load` gives, and a call that drops the pages of the files that it mapped.

    A runtime packs its own copy of the weights, and their mapped file would stay resident too. Only
    files whose paths have this `ending` count. Weights are never written, so a page that is needed
    is read again. Make the call only while the runtime still maps them: on whatever took their
    place, it would write zeros.
    """
    with _opening:
        before = _spans(ending)
        loaded = load()
        own = _spans(ending) - before

    def release() -> None:
        for start, end in own:
            length = ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_DONTNEED)

    return loaded, release


def _spans(ending: str) -> set[tuple[int, ...]]:
    with suppress(OSError):  # Only Linux lists a process's mappings.
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        spans = (line.split()[0].split("-") for line in lines if line.endswith(ending))
        return {tuple(int(address, 16) for address in span) for span in spans}
    return set()


def _forget_other_threads() -> None:
    global _opening
    _opening = threading.Lock()


after_fork(_forget_other_threads)
