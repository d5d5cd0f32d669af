"""The steps of `keras-janus demo`."""

import hashlib
import time
from collections.abc import Iterator
from pathlib import Path

import matplotlib

from keras_janus import __version__
from keras_janus.bundle.folder import Bundle
from keras_janus.bundle.manifest import BundleError
from keras_janus.cloud.in_process import InProcessSplit
from keras_janus.cloud.process import ServerProcess
from keras_janus.core.files import cache_folder, write_atomically
from keras_janus.core.schedule import alpha_grid
from keras_janus.datasets.image_lists import Sample
from keras_janus.datasets.trace import Trace
from keras_janus.demo.merge_picture import draw_merges
from keras_janus.demo.proxy import ThrottlingProxy
from keras_janus.demo.slowed import SlowedClient
from keras_janus.edge.client import Client
from keras_janus.edge.result import Result
from keras_janus.measuring.measure import Bench
from keras_janus.planning.options import Rules
from keras_janus.runtime.profiles import edge_engine
from keras_janus.runtime.registry import open_engine

SLOWDOWN = 6.0
LINKS = (
    ("good", Trace.steady(50, 10)),
    ("slow", Trace.steady(1.2, 20)),
    ("dead", Trace.steady(0, 10)),
    ("good", Trace.steady(50, 10)),
)
_FRAME_SECONDS = 0.4


def sample_photo() -> Path:
    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def cached_bundle(model: str) -> Bundle:
    """The model's int8 bundle, exported on first use."""
    name = hashlib.sha256(f"{__version__} {model}".encode()).hexdigest()[:12]
    folder = cache_folder() / "demo" / name
    try:
        bundle = Bundle.open(folder)
        for role in bundle.manifest.files:
            bundle.file(role)
        return bundle
    except BundleError:
        from keras_janus.export.bundles import export_bundle, load_model

        return Bundle.open(export_bundle(load_model(model), folder))


def classify_across_split(bundle: Bundle, picture: Path) -> Result:
    """Runs the photo through a LiteRT edge and a Keras cloud, and draws its merges."""
    manifest, geometry = bundle.manifest, bundle.manifest.geometry
    point, alpha = -(-geometry.num_layers * 2 // 5), min(0.4, alpha_grid(geometry)[-1])
    halves = InProcessSplit(bundle.folder, Rules(point=point, alpha=alpha, codec="quant"), None)
    halves.classify(sample_photo())  # The first run is not the one to time.
    result = halves.classify(sample_photo())
    bench = Bench(manifest, open_engine(bundle))
    sample = Sample(sample_photo().name, manifest.preprocessing.pixels(sample_photo()))
    points = sorted({1, point, max(geometry.num_layers - 1, 1)})
    write_atomically(picture, draw_merges(bench, sample, result.plan.schedule, points))
    return result


def tight_deadline_ms(bundle: Bundle) -> float:
    """A deadline that the slowed device meets alone only by pruning."""
    geometry = bundle.manifest.geometry
    profile = edge_engine(bundle)[1]
    unpruned_ms = profile.cumulative_ms(bundle.manifest.schedule, geometry)[-1]
    return max(round(0.8 * SLOWDOWN * unpruned_ms, -1), 20.0)


def replay_links(bundle: Bundle, deadline_ms: float, frames: int) -> Iterator[tuple[str, Result]]:
    """Classifies the photo `frames` times on each of `LINKS`, against a real server."""
    with (
        ServerProcess(bundle.folder, "--engine", "litert") as server,
        ThrottlingProxy(server.port, LINKS[0][1]) as proxy,
    ):
        client: Client = SlowedClient(
            bundle.folder, proxy.url, deadline_ms=deadline_ms, slowdown=SLOWDOWN
        )
        with client:
            for name, trace in LINKS:
                proxy.play(trace)
                for _ in range(frames):
                    result = client.classify(sample_photo())
                    yield name, result
                    time.sleep(max(_FRAME_SECONDS - result.latency_ms / 1e3, 0))
