"""Every runtime that can run a bundle's edge files, and opening a bundle on one."""

import ctypes
import functools
import importlib.util
import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.network import Network
from keras_janus.core.threads import after_fork, resolve_threads
from keras_janus.runtime.backends import WITHOUT_INT8, LiteRTFile, onnx_release, open_onnx
from keras_janus.runtime.engine import Engine, NamedStages, Runner


class RuntimeOptions(NamedTuple):
    """What the user asks of an engine, in the order in which `open_engine` takes it."""

    runtime: str = "auto"
    threads: int | None = None
    providers: Sequence[str] = ()


logger = logging.getLogger("keras_janus")


@dataclass(frozen=True)
class Runtime:
    """`module` must be installed. `role` is that of the exported model's file.

    With `weights_apart`, a file may have its weights in a second one.
    """

    open_file: Callable[[Path, int, Sequence[str]], Runner]
    release: Callable[[], str]
    module: str
    role: str
    suffix: str
    weights_apart: bool = False

    def role_of(self, network: Network) -> str:
        if not network.has_own_weights:
            return self.role
        return network.role if self.role == "edge" else f"{network.role}-{self.role}"


def weights_role(role: str) -> str:
    return f"{role}-weights"


DEFAULT_RUNTIME = "litert"
RUNTIMES = {
    "litert": Runtime(
        LiteRTFile, lambda: version("ai-edge-litert"), "ai_edge_litert", "edge", ".tflite"
    ),
    "onnx": Runtime(open_onnx, onnx_release, "onnxruntime", "onnx", ".onnx", True),
}
_open_stages: weakref.WeakSet[NamedStages] = weakref.WeakSet()


def check_name(runtime: str, *others: str) -> str:
    """Returns `runtime`, or raises unless it is a runtime's name or one of `others`."""
    if runtime not in (known := (*others, *RUNTIMES)):
        raise ValueError(f"`runtime` must be in {known}. Received: runtime={runtime!r}")
    return runtime


def is_installed(runtime: str) -> bool:
    return importlib.util.find_spec(RUNTIMES[runtime].module) is not None


def usable_runtimes(
    bundle: BundleFolder, wanted: str = "auto", providers: Sequence[str] = ()
) -> list[str]:
    """The runtimes that `wanted` allows, that are installed and that the bundle has a file for."""
    check_name(wanted, "auto")
    if providers and wanted not in ("auto", "onnx"):
        raise ValueError(f"Execution providers are ONNX Runtime's. Received: runtime={wanted!r}")
    wanted = "onnx" if providers else wanted
    if wanted == "auto":
        others = [name for name, runtime in RUNTIMES.items() if bundle.has(runtime.role)]
        installed = [name for name in others if is_installed(name)]
        return installed or [DEFAULT_RUNTIME]
    if not bundle.has(RUNTIMES[wanted].role):
        raise ValueError(
            f"The bundle {bundle.folder} has no file for {wanted}. Add one with: "
            f"keras-janus export {bundle.folder} --runtime {wanted}"
        )
    if not is_installed(wanted):
        raise ImportError(f"The runtime {wanted} needs: pip install {RUNTIMES[wanted].module}")
    return [wanted]


def open_engine(
    bundle: BundleFolder,
    runtime: str = DEFAULT_RUNTIME,
    threads: int | None = None,
    providers: Sequence[str] = (),
    *,
    only: Collection[str | None] | None = None,
) -> Engine:
    """The bundle's networks on `runtime`, or `only` those of some names."""
    manifest, chosen = bundle.manifest, RUNTIMES[runtime]
    if manifest.quantize and (gpus := [x for x in providers if x in WITHOUT_INT8]):
        raise ValueError(
            f"{gpus[0]} has no kernels for int8 products, so they would run on the CPU. Export "
            f"with `--quantize none` for it. Received: a bundle in {manifest.quantize}"
        )

    @functools.cache
    def stages(holder: Runtime, role: str, special: int) -> NamedStages:
        roles = role, *filter(bundle.has, [weights_role(role)])
        with loadable(list(map(bundle.path, roles))) as copies:
            for each, copy in zip(roles, copies, strict=True):
                bundle.check(each, copy)
            run = holder.open_file(copies[0], resolve_threads(threads), providers)
        _open_stages.add(opened := NamedStages(run, special))
        return opened

    def opened(network: Network) -> NamedStages:
        # A network without tokens has only a LiteRT file, as may one that is older than a runtime.
        holder = chosen if bundle.has(chosen.role_of(network)) else RUNTIMES[DEFAULT_RUNTIME]
        special = network.geometry.num_special if network.geometry else 0
        return stages(holder, holder.role_of(network), special)

    networks = [x for x in manifest.networks if only is None or x.name in only]
    return Engine(runtime, {x.name: (opened(x), x.geometry) for x in networks})


@contextmanager
def loadable(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Private copies of a model's files, side by side. They have no name once the block ends.

    The runtimes map their files into memory, so `cp -r` over a bundle would kill a process that
    had loaded the originals. They also take only paths in UTF-8, and no link as external data.
    """
    with ExitStack() as stack:
        try:
            scratch = tempfile.TemporaryDirectory(prefix="keras-janus-", ignore_cleanup_errors=True)
            folder = stack.enter_context(scratch)
            copies = [shutil.copyfile(path, Path(folder, path.name)) for path in paths]
        except OSError as error:  # A device with a full or read-only disk must still start.
            logger.warning("Running %s in place, so do not overwrite it: %s", paths[0], error)
            copies = list(paths)
        yield copies


def _abandon_inherited() -> None:
    """Freeing a runtime joins its threads, which a forked child lacks: it would hang."""
    for stages in _open_stages:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stages))
    _open_stages.clear()


after_fork(_abandon_inherited)
