"""What `Client.stream` skips, and how old its results get.

    python benchmarks/streams.py videos BUNDLE VIDEO... [--cost C]
    python benchmarks/streams.py scenes PHOTOS
    python benchmarks/streams.py live BUNDLE VIDEO [--minutes 10] [--pause-ms 0]

`videos` compares `skip_unchanged` with computing every frame, and with the same number of evenly
spaced frames. `scenes` counts which simulated changes are computed, and needs no model. `live`
follows an RTSP camera on loopback, and needs MediaMTX on PATH and a model that crops nothing.
"""

import argparse
import itertools
import multiprocessing
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image
from stream_camera import RtspCamera, now_ms, stamp_of
from stream_scenes import CHANGES, filmed, pair

import keras_janus as kj
from keras_janus.cli.common import print_table
from keras_janus.edge.result import Result
from keras_janus.edge.stillness import LastAnswer
from keras_janus.media.folders import find_inputs
from keras_janus.media.video import read_frames

FIRST_FRAMES = 200


def videos(bundle, files, cost, threads):
    rows = []
    with kj.Client(bundle, cost=cost, threads=threads) as client:
        for file in files:
            every = np.array([result.index for result in client.stream(file)])
            skipping = [(r.index, r.reused) for r in client.stream(file, skip_unchanged=True)]
            labels, reused = map(np.array, zip(*skipping, strict=True))
            for count in (len(every), FIRST_FRAMES):
                shares = compared(every[:count], labels[:count], reused[:count])
                rows.append([file.name, str(len(every[:count])), *(f"{s:.1%}" for s in shares)])
    headings = ["Video", "Frames", "Computed", "Same answer", "Evenly spaced", "Best constant"]
    print_table(headings, rows)


def compared(every, labels, reused):
    """The last share is that of the best label for each run of reuse, chosen with hindsight."""
    count, computed = len(every), int((~reused).sum())
    picks = np.arange(computed) * count // computed
    spaced = every[picks[np.searchsorted(picks, np.arange(count), "right") - 1]]
    runs = np.split(every, np.flatnonzero(~reused)[1:])
    best = sum(np.bincount(run).max() for run in runs) / count
    return computed / count, np.mean(labels == every), np.mean(spaced == every), best


def scenes(folder):
    rng = np.random.default_rng(0)
    photos = [
        Image.open(path).convert("RGB") for path in itertools.islice(find_inputs(folder), 100)
    ]
    cases = {
        name: [pair(p, settings, rng) for p in photos] for name, (settings, _) in CHANGES.items()
    }
    cases["The camera keeps panning, by 1 pixel a frame"] = [
        [(i / 30, filmed(photo, pan=i, rng=rng)) for i in range(10)] for photo in photos
    ]
    rows = [
        [name, f"{np.mean([*map(computed_share, films)]):.1%}"] for name, films in cases.items()
    ]
    print_table([f"Simulated, on {len(photos)} photos", "Computed"], rows)


def computed_share(frames):
    """Of the frames after the first."""
    last, result = LastAnswer(), Result(np.zeros(2), None, "edge", 0.0)
    reused = [last.answer(pixels, seconds, lambda: result)[1] for seconds, pixels in frames]
    return 1 - np.mean(reused[1:])


class TimedClient(kj.Client):
    """Notes when each frame was taken and how long it took. A pause simulates a slow device."""

    pause_ms = 0.0

    def _answer(self, pixels, started_ms, deadline_ms=None):
        start = time.monotonic()
        time.sleep(self.pause_ms / 1000)
        result = super()._answer(pixels, started_ms, deadline_ms)
        self.taken, self.compute_ms = stamp_of(pixels), 1000 * (time.monotonic() - start)
        return result


def run_camera(video, parent):
    """Films, and measures the source's own delay as a second reader that only decodes."""
    pictures = [frame for _, frame in itertools.islice(read_frames(video, 3), 60)]
    delays = {}
    with tempfile.TemporaryDirectory() as folder, RtspCamera(Path(folder), pictures) as camera:
        with av.open(camera.url, options={"rtsp_transport": "tcp"}, timeout=30) as container:
            parent.send(camera.url)
            for frame in container.decode(video=0):
                taken = stamp_of(frame.to_ndarray()[: frame.height, :, None])
                delays[taken] = now_ms() - taken
                if parent.poll():
                    break
        parent.send(delays)


def live(bundle, video, minutes, pause_ms, threads):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    rows, resident, process = [], {}, psutil.Process()
    with TimedClient(bundle, threads=threads) as client:
        client.pause_ms = pause_ms
        context.Process(target=run_camera, args=(video, theirs), daemon=True).start()
        theirs.close()
        try:
            for result in client.stream(ours.recv()):
                age = now_ms() - client.taken
                rows.append((client.taken, age, client.compute_ms, result.dropped, result.seconds))
                resident[int(result.seconds // 60)] = process.memory_info().rss / 1e6
                if result.seconds >= 60 * minutes:
                    break
        finally:
            ours.send("stop")
            delays = ours.recv()
    report(np.array([row for row in rows if row[0] in delays]), delays)
    print(f"{len(rows):,} results, {sum(row[3] for row in rows):,} frames dropped")
    print("Resident MB as each minute ends:", *(f"{mb:.1f}" for mb in resident.values()))
    print(f"Load average: {psutil.getloadavg()[1]:.1f}, on {psutil.cpu_count()} cores")


def report(rows, delays):
    taken, age, compute, _, seconds = rows.T
    source = np.array([delays[stamp] for stamp in taken])
    over = age[1:] - (compute[:-1] + compute[1:] + source[1:])
    series = {
        "Age, from capture to result": age,
        "  in the first tenth": age[: len(age) // 10],
        "  in the last tenth": age[-len(age) // 10 :],
        "Compute": compute,
        "The source's own delay": source,
        "Age less two computes and that delay": over,
    }
    table = [
        [k, *(f"{ms:.0f}" for ms in np.percentile(v, [50, 99, 100]))] for k, v in series.items()
    ]
    print_table(["ms", "Median", "99%", "Most"], table)
    late = seconds[1:][over > 0]
    print(f"Past that bound: {len(late)} of {len(over):,}; the first at {late[:10].round(1)} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = parser.add_subparsers(required=True)
    still, simulated, long = (parts.add_parser(run.__name__) for run in (videos, scenes, live))
    for part, run in ((still, videos), (long, live)):
        part.set_defaults(run=run)
        part.add_argument("bundle", type=Path)
        part.add_argument("--threads", type=int)
    still.add_argument("files", type=Path, nargs="+")
    still.add_argument("--cost", type=float)
    simulated.set_defaults(run=scenes)
    simulated.add_argument("folder", type=Path)
    long.add_argument("video", type=Path)
    long.add_argument("--minutes", type=float, default=10)
    long.add_argument("--pause-ms", type=float, default=0)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
