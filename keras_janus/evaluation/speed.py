"""How fast a bundle's default cascade is on this machine, from a file to its answer."""

import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from keras_janus.bundle.folder import BundleFolder
from keras_janus.datasets.data_set import read_data_set
from keras_janus.datasets.samples import spread_evenly
from keras_janus.edge.client import Client
from keras_janus.media.images import ImageError

_SMALL_FRAMES, _LARGE_FRAMES = 21, 5


def frames_a_second(
    bundle: BundleFolder, photos: Path, second_share: float, threads: int | None
) -> dict[str, float]:
    """Each network is timed alone, since taught photos would get too few second passes."""
    entries, frozen = read_data_set(photos, label_column="none").photos, bundle.manifest.frozen
    paths = [entries[i].path for i in spread_evenly(len(entries), _SMALL_FRAMES)]
    assert frozen is not None

    def seconds(cost: float, count: int) -> float:
        times = []
        with Client(bundle.folder, cost=cost, threads=threads) as client:
            for path in islice(cycle(paths), count):
                with suppress(ImageError):
                    started = time.perf_counter()
                    client.classify(path)
                    times.append(time.perf_counter() - started)
        return median(times)

    small, large = seconds(frozen.cost(frozen.schedule), _SMALL_FRAMES), seconds(1, _LARGE_FRAMES)
    return {
        "frames_a_second": 1 / (small + second_share * large),
        "model_frames_a_second": 1 / large,
    }
