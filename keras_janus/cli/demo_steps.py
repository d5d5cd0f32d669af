"""What `keras-janus demo` runs. The command does the telling."""

import hashlib
import time
from collections.abc import Iterator
from pathlib import Path

from keras_janus import __version__
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import BundleError
from keras_janus.cli.demo_proxy import ThrottlingProxy
from keras_janus.cli.demo_slowed import SlowedClient
from keras_janus.cli.demo_views import close_ups, sample_photo
from keras_janus.core.files import cache_folder
from keras_janus.core.plan import Level, default_levels
from keras_janus.datasets.entries import Entry
from keras_janus.edge.client import Client
from keras_janus.edge.result import Result
from keras_janus.evaluation.evaluate import Evaluation, evaluate
from keras_janus.evaluation.evaluator import Evaluator
from keras_janus.evaluation.trace import Trace
from keras_janus.runtime.pool import EnginePool
from keras_janus.runtime.profiles import edge_engine
from keras_janus.teaching.learning import read_heads

SLOWDOWN = 6.0
_MEAN_COST = 0.125
_COSTS = (1.0, 0.7, 0.5, 0.4)
_GOOD_LINK = Trace.steady(50, 10)
_SLOW_LINK_BYTES = 48_000  # In the time of one deadline.
_FRAME_SECONDS = 0.6


def cached_bundle(model: str, small: str | None = None) -> BundleFolder:
    """The model's int8 bundle, with the `small` network, made anew if a file has changed."""
    sources = [Path(name).resolve() for name in (model, small) if name]
    files = [path for x in sources for path in (x, *sorted(x.glob("*"))) if path.is_file()]
    key = [__version__, model, small, *((str(path), path.stat().st_mtime_ns) for path in files)]
    folder = cache_folder() / "demo" / hashlib.sha256(repr(key).encode()).hexdigest()[:12]
    try:
        bundle = BundleFolder.open(folder)
        for role in bundle.manifest.files:
            bundle.file(role)
    except BundleError:
        from keras_janus.export.bundles import export_bundle, load_model

        bundle = BundleFolder.open(export_bundle(load_model(model), folder))
    if small and not any(network.is_separate for network in bundle.manifest.networks):
        from keras_janus.models.loading import load_network
        from keras_janus.training.storing import add_network

        bundle.manifest.check_can_hold_others()
        bundle = add_network(bundle, load_network(small), small)[0]
    return bundle


def cascade_beside_whole(bundle: BundleFolder, views: list[Entry]) -> list[tuple[Result, Result]]:
    """Each view's answer by the default cascade, and by the exported model."""
    small = min(x.cost(x.schedule) for x in bundle.manifest.networks if x.is_separate)
    answers = []
    for mean_cost in (max(_MEAN_COST, small), None):
        with Client(bundle.folder, mean_cost=mean_cost) as client:
            answers.append([client.classify(view.path) for view in views])
    return list(zip(*answers, strict=True))


def level_near(bundle: BundleFolder, cost: float) -> Level:
    levels = default_levels([bundle.manifest.model])
    return min(levels, key=lambda level: abs(level.cost - cost))


def compare_levels(bundle: BundleFolder, views: list[Entry]) -> Evaluation:
    """The exported model and a few cheaper levels, on each view."""
    levels = list(dict.fromkeys(level_near(bundle, cost) for cost in _COSTS))
    bench = Evaluator(bundle.manifest, EnginePool(edge_engine(bundle)[0]), read_heads(bundle))
    return evaluate(bench, levels, views, [None] * len(views))


def classify_across_cut(bundle: BundleFolder, server: str) -> Result:
    """The photo at about half the work, with two fifths of the blocks on the device."""
    point, cost = -(-bundle.manifest.geometry.num_layers * 2 // 5), level_near(bundle, 0.5).cost
    with Client(bundle.folder, server, point=point, cost=cost) as client:
        return client.classify(sample_photo())


def ask_when_unsure(bundle: BundleFolder, server: str) -> Iterator[tuple[float, Result]]:
    """Each close-up's zoom, and its answer after a first pass at about half the work."""
    cost = level_near(bundle, 0.5).cost
    with Client(bundle.folder, server, cost=cost, offload="unsure") as client:
        for zoom, image in close_ups():
            yield zoom, client.classify(image)


def tight_deadline_ms(bundle: BundleFolder) -> float:
    """A deadline that the slowed device meets alone only by pruning."""
    manifest, profile = bundle.manifest, edge_engine(bundle)[1]
    unpruned_ms = profile.cumulative_ms(manifest.schedule, manifest.geometry)[-1]
    return max(round(0.8 * SLOWDOWN * unpruned_ms, -1), 40.0)


def replay_links(
    bundle: BundleFolder, port: int, deadline_ms: float, frames: int
) -> Iterator[tuple[float, Result]]:
    """The photo `frames` times each on a good, slow, dead and good link, with its Mbit/s."""
    rates = 50.0, round(_SLOW_LINK_BYTES * 8e-3 / deadline_ms, 2), 0.0, 50.0
    with (
        ThrottlingProxy(port, _GOOD_LINK) as proxy,
        SlowedClient(
            bundle.folder, proxy.url, deadline_ms=deadline_ms, slowdown=SLOWDOWN
        ) as client,
    ):
        for rate in rates:
            proxy.play(Trace.steady(rate, 10))
            for _ in range(frames):
                result = client.classify(sample_photo())
                yield rate, result
                time.sleep(max(_FRAME_SECONDS - result.latency_ms / 1e3, 0))
