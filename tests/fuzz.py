"""Fuzzes one of the parsers, guided by coverage. Needs `pip install atheris`.

    python -m tests.fuzz trace --minutes 12 --out fuzz/

An input must give a usable result or the parser's own error. The first input of each other
outcome is saved under `--out`, and the exit status is then 1.
"""

import argparse
import json
import logging
import math
import os
import resource
import shutil
import struct
import sys
import time
import traceback
import zlib
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["keras_janus"]):
    from keras_janus.bundle.calibration import read_calibration
    from keras_janus.bundle.folder import MANIFEST, BundleFolder, checksum
    from keras_janus.bundle.manifest import BundleError
    from keras_janus.core.errors import WireError
    from keras_janus.core.geometry import Activations
    from keras_janus.core.plan import Cut
    from keras_janus.core.schedule import engine_token_counts
    from keras_janus.datasets.samples import class_indices, list_images
    from keras_janus.evaluation.trace import read_trace
    from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS
    from keras_janus.runtime.packet import Packets
    from keras_janus.runtime.protocol import InferRequest, read_call, read_response, write_request

DATA = Path(__file__).parent / "data"
BUNDLE = DATA / "formats" / "v1" / "bundle"


def trace(folder):
    def check(data):
        (folder / "trace").write_bytes(data)
        try:
            link = read_trace(folder / "trace").trace
        except ValueError as error:
            return own(error)
        assert 0 < link.duration_ms < math.inf
        assert 0 <= link.mean_mbps < math.inf
        assert link.sent_at(5, 1000) >= 5

    paths = [*(DATA / "cases" / "traces").iterdir(), *(DATA / "iperf").iterdir()]
    others = [b"#####\nRun 1\n1,2.5,3\nRun 2\n0,0.1,0.2\n4,5,6\n", b"1\n2\n2\n5\n9\n"]
    return check, [path.read_bytes() for path in paths] + others


def image_list(folder):
    lists = shutil.copytree(DATA / "cases" / "lists", folder / "lists", dirs_exist_ok=True)

    def check(data):
        (lists / "list").write_bytes(data)
        try:
            classes = class_indices(list_images(lists / "list"), list("abcdefg"), 7)
        except ValueError as error:
            return own(error)
        assert set(classes) <= {None, *range(7)}

    return check, [path.read_bytes() for path in [*lists.glob("*.csv"), *lists.glob("*.txt")]]


def own(error):
    """Raises unless the message is ours, and not that of a library which choked."""
    while error.__cause__:
        error = error.__cause__
    if not traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise"):
        raise error


def packet(_folder):
    bundle = BundleFolder.open(BUNDLE)
    manifest, packets = bundle.manifest, Packets(bundle.manifest)

    def check(data):  # With a true checksum, or nothing would get past it.
        with suppress(WireError):
            _, state = packets.read(data + struct.pack("<I", zlib.crc32(data)))
            assert np.isfinite(state.values).all()

    rng, count = (
        np.random.default_rng(0),
        engine_token_counts(manifest.schedule, manifest.geometry)[1],
    )
    pixels = rng.integers(0, 256, manifest.image_shape, np.uint8)
    tokens = rng.normal(size=(count, manifest.geometry.hidden_dim)).astype("f")
    cuts = [Activations(0, pixels), Activations(1, tokens, np.ones(count, "f"))]
    return check, [
        packets.write(Cut(point, manifest.schedule, codec), pixels, cuts[point])[:-4]
        for point, codecs in enumerate((IMAGE_CODECS, TOKEN_CODECS))
        for codec in codecs
    ]


def protocol(_folder):
    def check(data):  # A zero byte marks the end of the JSON.
        head, mark, tail = data.partition(b"\0")
        length = str(len(head)) if mark else None
        with suppress(WireError):
            read_call(head + tail, length)
        with suppress(WireError):
            read_response(head + tail, length, 2)

    body, headers = write_request(InferRequest("packet", b"abc", 5.0, id="a"))
    (end,) = map(int, headers.values())
    seeds = [body[:end] + b"\0" + body[end:], b'{"id":"a","parameters":{"ms":1}}\0' + bytes(8)]
    for kind, shape, data in [
        ("BYTES", [2], ["YQ==", {"b64": "Yg=="}]),
        ("UINT8", [1, 2, 2], [[[1, 2], [3, 4]]]),
        ("FP16", [1, 2], [0.5, 1e3]),
    ]:
        request = {
            "inputs": [{"name": "image", "datatype": kind, "shape": shape, "data": data}],
            "outputs": [{"name": "logits", "parameters": {"classification": 2}}],
            "parameters": {"timeout": 10, "point": 1, "cost": 0.5},
        }
        seeds.append(json.dumps(request).encode())
    return check, seeds


def manifest(folder):
    bundle = shutil.copytree(BUNDLE, folder / "bundle", dirs_exist_ok=True)

    def check(data):
        with suppress(ValueError, TypeError, RecursionError):  # With a true checksum, if it can.
            fields = json.loads(data)
            data = json.dumps(fields | {"checksum": checksum(fields)}).encode()
        (bundle / MANIFEST).write_bytes(data)
        with suppress(BundleError):
            opened = BundleFolder.open(bundle)
            assert 0 < opened.manifest.model.cost(opened.manifest.schedule) < math.inf
            read_calibration(opened)

    fields = json.loads((BUNDLE / MANIFEST).read_bytes())
    del fields["checksum"]
    variant = {"small": {"image_shape": [8, 8, 3], "geometry": fields["geometry"]}}
    newer = fields | {"version": 2, "output_kind": "sigmoid", "variants": variant}
    return check, [json.dumps(each, separators=",:").encode() for each in (fields, newer)]


def main():
    targets = {f.__name__: f for f in (trace, image_list, packet, protocol, manifest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=targets)
    parser.add_argument("--minutes", type=float, default=12)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    logging.disable()
    corpus = args.out / args.target / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    check, seeds = targets[args.target](corpus.parent)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    start, cases, faults = time.monotonic(), 0, set()

    def run(data):
        nonlocal cases
        cases += 1
        try:
            check(data)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            fault = f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
            if fault not in faults:
                faults.add(fault)
                (corpus.parent / fault).write_bytes(data)
                print(f"{fault}: {error!s:.200}", flush=True)
        if (seconds := time.monotonic() - start) > 60 * args.minutes:
            cpu = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
            print(f"{args.target}: {cases:,} cases in {seconds:.0f} s ({cpu:.0f} s of CPU)")
            sys.stdout.flush()
            os._exit(bool(faults))  # libFuzzer never returns to Python.

    options = ["-max_len=4096", "-verbosity=0", f"-artifact_prefix={corpus.parent}/"]
    atheris.Setup([sys.argv[0], *options, str(corpus)], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
