"""How fast an archive is labelled on all cores, and how memory grows with its size.

    python benchmarks/archives.py speed BUNDLE FOLDER --mean-cost 0.125
    python benchmarks/archives.py memory BUNDLE PHOTO --counts 10000 100000

`speed` needs an idle machine for under two minutes. All contenders answer the same photos, in
turns, with their engines loaded. Separate processes share no interpreter lock, so their rate is the
most that the machine allows. `memory` runs the command on hard links to one photo: give it a tiny
model.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from device import cpu_name

import keras_janus as kj
from keras_janus.core.threads import resolve_threads
from keras_janus.evaluation.predictions import open_archive_file
from keras_janus.media.folders import find_inputs
from keras_janus.runtime.pool import AHEAD

SPIN_SECONDS = 0.1  # A runtime's threads spin for a while after a run.
MOST_LINKS = 50_000  # To one file. File systems have limits.
_own = {}


def open_own(bundle, rules, ready):
    _own["client"] = kj.Client(bundle, threads=1, **rules)
    ready.release()


def answer_own(path):
    return _own["client"].classify(path).index


def with_rows(client, paths, cores, file):
    """One `classify_many` for all turns. Between two, it reads ahead into missing files only."""
    gap = [f"{paths[0]}/missing"] * AHEAD * cores
    results = client.classify_many(itertools.cycle([*gap, *paths]))

    def turn():
        assert all(isinstance(next(results), ValueError) for _ in gap)
        found = []
        for path, result in zip(paths, results, strict=False):
            file.add(path.name, None, "", result)
            found.append(result.index)
        return found

    return turn


def contenders(args, rules, stack):
    cores, spawn = resolve_threads(None), multiprocessing.get_context("spawn")
    one, usual = (
        stack.enter_context(kj.Client(args.bundle, threads=n, **rules)) for n in (1, None)
    )
    ready = spawn.Semaphore(0)
    processes = stack.enter_context(spawn.Pool(cores, open_own, (args.bundle, rules, ready)))
    for _ in range(cores):
        ready.acquire()
    found, paths = list(find_inputs(args.folder)), []
    ends = time.perf_counter() + args.seconds
    for place in itertools.cycle(np.random.default_rng(0).permutation(len(found))):
        if time.perf_counter() > ends and len(paths) % cores == 0:
            break
        one.classify(found[place])
        paths.append(found[place])
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    file = stack.enter_context(open_archive_file(Path(folder, "rows.csv"), "model", "settings"))
    file.mend()
    many = with_rows(usual, paths, cores, file)
    many()
    return len(paths), {
        "`classify`, one thread": lambda: [one.classify(path).index for path in paths],
        f"`classify`, {cores} threads": lambda: [usual.classify(path).index for path in paths],
        "`classify_many`, writing rows": many,
        f"{cores} processes": lambda: processes.map(answer_own, paths, chunksize=1),
    }


def speed(args):
    print(f"{cpu_name()}, load {os.getloadavg()[0]:.1f} at the start")
    print(
        "| Rules | How | Photos a second | Speed | Least to most | Same class |\n"
        + "|---" * 6
        + "|"
    )
    for rules in [{}] * args.plain + [{"mean_cost": cost} for cost in args.mean_cost]:
        with ExitStack() as stack:
            count, runs = contenders(args, rules, stack)
            seconds, answers = {name: [] for name in runs}, {}
            for _, (name, run) in itertools.product(range(args.turns), runs.items()):
                time.sleep(SPIN_SECONDS)
                started = time.perf_counter()
                answers[name] = np.array(run())
                seconds[name].append(time.perf_counter() - started)
        first = next(iter(runs))
        for name, laps in seconds.items():
            ratios, same = np.divide(seconds[first], laps), answers[name] == answers[first]
            print(
                f"| {rules or 'None'} | {name} | {count / np.median(laps):.1f} "
                f"| {np.median(ratios):.2f} | {ratios.min():.2f} to {ratios.max():.2f} "
                f"| {same.sum()} of {count} |",
                flush=True,
            )


def link(photo, folder, count, each):
    """`count` photos, `each` to a subfolder, and a list of them."""
    names = [f"{n // each:04}/IMG_{n:07}{photo.suffix}" for n in range(count)]
    for number, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if number % MOST_LINKS == 0:
            original = shutil.copy(photo, path)
        else:
            path.hardlink_to(original)
    (folder / "list.txt").write_text("\n".join(names))


def peak_mb(*arguments):
    """A child's own figure would start from this process's, so a small one stands between."""
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", code, sys.executable, "-m", "keras_janus", "classify"]
    return int(subprocess.check_output([*command, *arguments])) / 1024


def memory(args):
    print("| Photos | A folder, MB | Resuming it | Resuming, as a list |\n" + "|---" * 4 + "|")
    for count in args.counts:
        with tempfile.TemporaryDirectory() as scratch:
            folder, out = Path(scratch, "photos"), Path(scratch, "out.csv")
            link(args.photo, folder, count, args.each)
            peaks = [peak_mb(args.bundle, folder, "--predictions", out)]
            rows = out.read_bytes().splitlines(keepends=True)
            assert len(rows) == count + 1
            for given in (folder, folder / "list.txt"):
                named = f"input={given.relative_to(scratch)}".encode()
                out.write_bytes(b"".join(rows[:-1000]).replace(b"input=photos", named))
                peaks.append(peak_mb(args.bundle, given, "--predictions", out))
        print(f"| {count:,} |", *(f"{peak:.0f} |" for peak in peaks), flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    timing, sizing = commands.add_parser("speed"), commands.add_parser("memory")
    for command, function, given in (timing, speed, "folder"), (sizing, memory, "photo"):
        command.set_defaults(function=function)
        command.add_argument("bundle", type=Path)
        command.add_argument(given, type=Path)
    timing.add_argument("--mean-cost", type=float, nargs="+", default=[])
    timing.add_argument("--plain", action=argparse.BooleanOptionalAction, default=True)
    timing.add_argument("--seconds", type=float, default=3.5, help="of a turn on one thread")
    timing.add_argument("--turns", type=int, default=3)
    sizing.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    sizing.add_argument("--each", type=int, default=1000, help="photos in a subfolder")
    args = parser.parse_args()
    args.function(args)


if __name__ == "__main__":
    main()
