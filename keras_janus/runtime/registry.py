"""Every runtime that can run a bundle's edge files, and opening a bundle on one."""

import ctypes
import functools
import importlib.util
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from keras_janus.bundle.folder import Bundle
from keras_janus.core.threads import after_fork, resolve_threads
from keras_janus.runtime import litert, onnx
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.stages import NamedStages, Runner


@dataclass(frozen=True)
class Runtime:
    """`module` must be installed. The roles are those of the model's file and the distilled one.

    With `weights_apart`, each may have its weights in a second file.
    """

    open_file: Callable[[Path, int, Sequence[str]], Runner]
    release: Callable[[], str]
    module: str
    role: str
    distilled_role: str
    suffix: str
    weights_apart: bool = False

    @property
    def distilled_roles(self) -> tuple[str, str]:
        return self.distilled_role, weights_role(self.distilled_role)


def weights_role(role: str) -> str:
    return f"{role}-weights"


DEFAULT_RUNTIME = "litert"
RUNTIMES = {
    "litert": Runtime(
        litert.open_file, litert.release, "ai_edge_litert", "edge", "distilled", ".tflite"
    ),
    "onnx": Runtime(
        onnx.open_file, onnx.release, "onnxruntime", "onnx", "distilled-onnx", ".onnx", True
    ),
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
    only: Collection[str | None] | None = None,
) -> Engine:
    """The model and its variants on `runtime`, or `only` some of them. None names the model."""
    manifest, chosen = bundle.manifest, RUNTIMES[runtime]

    @functools.cache
    def stages(distilled: bool) -> NamedStages:
        # A runtime that was added after distilling has no distilled file.
        lacking = distilled and not bundle.has(chosen.distilled_role)
        holder = RUNTIMES[DEFAULT_RUNTIME] if lacking else chosen
        role = holder.distilled_role if distilled else holder.role
        with _checked_file(bundle, role) as path:
            run = holder.open_file(path, resolve_threads(threads), providers)
        _open_stages.add(opened := NamedStages(run, manifest.geometry.num_special))
        return opened

    trained = {None: False} | {name: x.distilled for name, x in manifest.variants.items()}
    names = [name for name in trained if only is None or name in only]
    return Engine(runtime, {x: (stages(trained[x]), manifest.geometry_of(x)) for x in names})


@contextmanager
def _checked_file(bundle: Bundle, role: str) -> Iterator[Path]:
    """A model's file, with any weights beside it, all of which match their hashes."""
    paths = [bundle.file(each) for each in (role, *filter(bundle.has, [weights_role(role)]))]
    if len(paths) == 1 or not any(x.is_symlink() or x.stat().st_nlink > 1 for x in paths):
        yield paths[0]
        return
    # ONNX Runtime takes no link as external data, and backups and data stores make them.
    with tempfile.TemporaryDirectory(prefix="keras-janus-", ignore_cleanup_errors=True) as folder:
        copies = [shutil.copyfile(path, Path(folder, path.name)) for path in paths]
        yield copies[0]


def _abandon_inherited() -> None:
    """Freeing a runtime joins its threads, which a forked child lacks: it would hang."""
    for stages in _open_stages:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stages))
    _open_stages.clear()


after_fork(_abandon_inherited)
