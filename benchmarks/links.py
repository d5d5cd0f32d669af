"""The server and the scheduler: on loopback, and on recorded links in simulation."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np

import keras_janus as kj
from benchmarks import bare
from benchmarks.measure import in_turns
from keras_janus.cli.demo_stand_ins import ThrottlingProxy, slowed_client
from keras_janus.cloud.server import ServerProcess
from keras_janus.evaluation.trace import Trace

CLIENTS, SERVED, TURNS = 8, 24, 3
# Milliseconds, Mbit/s and round trips: dead for 13% of the time, and at 1 Mbit/s for 15%.
FAILING = Trace([3000, 1000, 2000, 1500, 2000, 300], [50, 0, 50, 1, 50, 0], [8] * 6)
LIVE_FRAMES, LIVE_DEADLINE_MS, LIVE_SLOWDOWN = 100, 400, 6
EDGE_MS, CLOUD_MS, DEADLINES_MS, SIMULATED_PHOTOS = 250, 10, (60, 130, 200), 100
TRACES = {"static": "toward_p1", "walking": "toward", "driving": "throughput"}
OURS = "janus", "adaptive"


def server(work):
    bundle, photos = work.vit_b(), work.imagenet()[0]
    with ServerProcess(bundle, "--engine", "litert", "--workers", "2") as process:
        yield (
            "throughput",
            throughput(bundle, f"{process.url}/v2/models/vit/infer", photos[:SERVED]),
        )
    with (
        ServerProcess(bundle, "--threads", "1") as process,
        ThrottlingProxy(process.port, FAILING) as proxy,
        slowed_client(
            bundle, proxy.url, slowdown=LIVE_SLOWDOWN, deadline_ms=LIVE_DEADLINE_MS, threads=1
        ) as client,
    ):
        results = []
        for photo in photos[:LIVE_FRAMES]:
            results.append(client.classify(photo))
            time.sleep(max(LIVE_DEADLINE_MS - results[-1].latency_ms, 0) / 1e3)
    row = {"frames": len(results), "deadline_ms": LIVE_DEADLINE_MS}
    by_server = sum(x.answered_by == "cloud" for x in results)
    yield "outages", row | {"late": sum(x.late for x in results), "by_the_server": by_server}


def throughput(bundle, url, paths):
    """Clients post JPEG files, from the same two cores. The bare runtime has a file on each."""
    runs = [bare.vit(bundle) for _ in range(2)]

    def post(path):
        headers = {"Inference-Header-Content-Length": "0"}
        with urlopen(Request(url, path.read_bytes(), headers)) as reply:
            return reply.read()

    with ThreadPoolExecutor(CLIENTS) as clients:
        contenders = {
            "server": lambda paths: list(clients.map(post, paths)),
            "bare": partial(bare.on_two_cores, [lambda run=run: run for run in runs]),
        }
        laps = in_turns(contenders, [paths] * TURNS, turn=1)
    served, alone = (1e3 * len(paths) / np.median(each.ms) for each in laps.values())
    return {"frames_a_second": served, "bare_frames_a_second": alone, "share": served / alone}


def simulation(work):
    """The profile is scaled so that unpruned ViT-B takes `EDGE_MS` and `CLOUD_MS`."""
    bundle = kj.Bundle(work.vit_b())
    here_ms = bundle.plan(deadline_ms=None, mbps=1e-6, threads=1).predicted_ms
    rows = bundle.simulate(
        trace=[odd_runs(work, motion, kind) for motion in TRACES for kind in ("5g", "lte")],
        images=work.data / "imagenet-val/eval.csv",
        max_images=SIMULATED_PHOTOS,
        deadline_ms=DEADLINES_MS,
        edge_slowdown=EDGE_MS / here_ms,
        cloud_speedup=here_ms / CLOUD_MS,
        threads=1,
    )
    for trace, deadline in dict.fromkeys((x["trace"], x["deadline_ms"]) for x in rows):
        cell = {x["policy"]: x for x in rows if (x["trace"], x["deadline_ms"]) == (trace, deadline)}
        right = {policy: x["correct_on_time"] for policy, x in cell.items()}
        best = max(right.keys() - {*OURS, "unsure"}, key=lambda name: (right[name], name))
        yield (
            "simulation",
            {"trace": Path(trace).stem, "deadline_ms": int(deadline)}
            | {f"{policy}_right": right[policy] for policy in ("mixed", "janus-paper", *OURS)}
            | {"best_baseline": best, "its_right": right[best]}
            | {f"adaptive_{key}": cell["adaptive"][key] for key in ("missed", "cut_share")},
        )


def odd_runs(work, motion, kind):
    """The scheduler's constants were chosen on the even-numbered runs."""
    for measure in ("ping", "throughput"):
        name = TRACES[motion].replace("throughput", measure)
        text = (work.data / f"traces/{measure}/{motion}/{kind}/{name}.list").read_text()
        runs = re.split(r"(?m)^(?=Run \d+)", text)[1:]
        path = work.folder / f"traces/{measure}/{motion} {kind.upper()}.list"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(run for run in runs if int(re.search(r"\d+", run)[0]) % 2))
    return path
