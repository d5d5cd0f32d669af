"""Every runtime that can run a bundle's edge files, and opening a bundle on one."""

import ctypes
import importlib.util
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_janus.bundle.folder import Bundle
from keras_janus.core.geometry import Geometry
from keras_janus.core.threads import after_fork, resolve_threads
from keras_janus.runtime import litert, onnx
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.stages import NamedStages, Runner, Stages


@dataclass(frozen=True)
class Runtime:
    """`module` must be installed. The roles are those of the model's file and the distilled one."""

    open_file: Callable[[Path, int, Sequence[str]], Runner]
    release: Callable[[], str]
    module: str
    role: str
    distilled_role: str
    suffix: str


DEFAULT_RUNTIME = "litert"
RUNTIMES = {
    "litert": Runtime(
        litert.open_file, litert.release, "ai_edge_litert", "edge", "distilled", ".tflite"
    ),
    "onnx": Runtime(onnx.open_file, onnx.release, "onnxruntime", "onnx", "distilled-onnx", ".onnx"),
}
_open_stages: weakref.WeakSet[NamedStages] = weakref.WeakSet()


def check_name(runtime: str, *others: str) -> str:
    """Returns `runtime`, or raises unless it is a runtime's name or one of `others`."""
    if runtime not in (known := (*others, *RUNTIMES)):
        raise ValueError(f"`runtime` must be in {known}. Received: runtime={runtime!r}")
    return runtime


def usable_runtimes(
    bundle: Bundle, wanted: str = "auto", providers: Sequence[str] = ()
) -> list[str]:
    """The runtimes that `wanted` allows, that are installed and that the bundle has a file for."""
    check_name(wanted, "auto")
    if providers and wanted not in ("auto", "onnx"):
        raise ValueError(f"Execution providers are ONNX Runtime's. Received: runtime={wanted!r}")
    wanted = "onnx" if providers else wanted
    if wanted == "auto":
        others = [name for name, runtime in RUNTIMES.items() if bundle.has(runtime.role)]
        installed = [name for name in others if importlib.util.find_spec(RUNTIMES[name].module)]
        return installed or [DEFAULT_RUNTIME]
    if not bundle.has(RUNTIMES[wanted].role):
        raise ValueError(
            f"The bundle {bundle.folder} has no file for {wanted}. Add one with: "
            f"keras-janus export {bundle.folder} --runtime {wanted}"
        )
    if not importlib.util.find_spec(RUNTIMES[wanted].module):
        raise ImportError(f"The runtime {wanted} needs: pip install {RUNTIMES[wanted].module}")
    return [wanted]


def open_engine(
    bundle: Bundle,
    runtime: str = DEFAULT_RUNTIME,
    threads: int | None = None,
    providers: Sequence[str] = (),
    *,
    variants: bool = True,
) -> Engine:
    """The model, and by default its variants, on `runtime`."""
    manifest, chosen = bundle.manifest, RUNTIMES[runtime]

    def stages(runtime: Runtime, role: str) -> NamedStages:
        run = runtime.open_file(bundle.file(role), resolve_threads(threads), providers)
        _open_stages.add(opened := NamedStages(run, manifest.geometry.num_special))
        return opened

    by_weights = {False: stages(chosen, chosen.role)}
    models: dict[str | None, tuple[Stages[Any], Geometry]]
    models = {None: (by_weights[False], manifest.geometry)}
    for name, variant in manifest.variants.items() if variants else ():
        if variant.distilled not in by_weights:
            # A runtime that was added after distilling has no distilled file.
            holder = chosen if bundle.has(chosen.distilled_role) else RUNTIMES[DEFAULT_RUNTIME]
            by_weights[True] = stages(holder, holder.distilled_role)
        models[name] = by_weights[variant.distilled], variant.geometry
    return Engine(runtime, models)


def _abandon_inherited() -> None:
    """Freeing a runtime joins its threads, which a forked child lacks: it would hang."""
    for stages in _open_stages:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stages))
    _open_stages.clear()


after_fork(_abandon_inherited)
