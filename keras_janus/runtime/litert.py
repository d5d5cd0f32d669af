"""A TFLite file's signatures on LiteRT. All of LiteRT's private names that we use are here."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from keras_janus.runtime.pages import load_mapped
from keras_janus.runtime.stages import Runner


def release() -> str:
    return version("ai-edge-litert")


def open_file(path: Path, threads: int, providers: Sequence[str]) -> Runner:
    return _Signatures(path, threads)


class _Signatures:
    """LiteRT's own signature runner resizes every input and copies every output, at each call."""

    def __init__(self, path: Path, threads: int) -> None:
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
    """Its buffers, and so the views of its outputs, move only when the token count changes."""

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
