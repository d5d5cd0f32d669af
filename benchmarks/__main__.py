"""Runs the benchmarks, and writes one flat row a result.

    python -m benchmarks DATA [SUITE ...] [--publish]

Each suite runs in a process of its own, and its rows replace those in WORK/SUITE.jsonl. README.md
has the methods.
"""

import argparse
import json
import multiprocessing
import os
import pkgutil
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks.publish import publish
from benchmarks.workspace import Workspace

# The first runs `create`, whose bundles most others use.
SUITES = {
    "create": "own_classes:create",
    "own": "own_classes:cascades",
    "frames": "frames:sure_frames",
    "imagenet": "imagenet:cascades",
    "levels": "imagenet:levels",
    "features": "features:all_features",
    "accumulation": "accumulation:updates",
    "mec-time": "mec:times",
    "mec-memory": "mec:memory",
    "mec-tflite": "mec:in_tflite",
    "server": "links:server",
    "simulation": "links:simulation",
    "field": "field:situations",
    "training": "field:training",
}


def setting():
    """What a row was measured with. The commit is the last that changed the package."""

    def git(*arguments):
        source = Path(__file__).parents[1] / "keras_janus"
        return subprocess.check_output(["git", *arguments, "."], cwd=source, text=True).strip()

    cpu = dict(re.findall(r"(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    return {
        "commit": git("log", "-1", "--format=%h") + "-dirty" * bool(git("status", "--short")),
        "cpu": ", ".join(f"{cpu.get(key)}" for key in ("model name", "cpu family", "model")),
        "cores": os.cpu_count(),
        "litert": version("ai-edge-litert"),
    }


def run_suite(name, work):
    common, lines = setting() | {"seed": work.seed}, []
    for table, row in pkgutil.resolve_name(f"benchmarks.{SUITES[name]}")(work):
        lines.append(json.dumps({"table": table, **row, **common}, default=float) + "\n")
        print(lines[-1], end="", flush=True)
    (work.folder / f"{name}.jsonl").write_text("".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="as README.md lays it out")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--seed", type=int, default=1, help="of the splits of the own classes")
    parser.add_argument("--publish", action="store_true", help="only write the rows into the docs")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"Choose from {', '.join(SUITES)}. Received: {', '.join(unknown)}")
    work = Workspace(args.data.resolve(), args.work.resolve() / f"seed-{args.seed}", args.seed)
    if args.publish:
        files = filter(Path.exists, (work.folder / f"{name}.jsonl" for name in SUITES))
        publish([json.loads(line) for file in files for line in file.read_text().splitlines()])
        return
    work.folder.mkdir(parents=True, exist_ok=True)
    os.environ["KERAS_JANUS_CACHE"] = str(work.folder / "cache")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # As the command does.
    failed = []
    for name in args.suites or SUITES:
        started = time.monotonic()
        process = multiprocessing.get_context("fork").Process(target=run_suite, args=(name, work))
        process.start()
        process.join()
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
        if process.exitcode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
