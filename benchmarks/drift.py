"""Shows the manual's drift alert on a stream that turns from known photos to others.

    python benchmarks/drift.py BUNDLE KNOWN_PHOTOS OTHER_PHOTOS [--frames 60]

`watch` plays a photo a second, and Prometheus, which must be on PATH, evaluates the rule in
docs/operations.md. Only the rule's times are changed: each of its minutes is a second here.
"""

import argparse
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import av
from PIL import Image

from keras_janus.media.folders import find_inputs

MANUAL = Path(__file__).parents[1] / "docs" / "operations.md"


def film(path, folders, count):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=1, width=256, height=256)
        for folder in folders:
            for photo in random.Random(0).sample(sorted(find_inputs(folder, False)), count):
                image = Image.open(photo).convert("RGB").resize((256, 256))
                container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_prometheus(folder, rules, port, target):
    job = {"job_name": "device", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
    times = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    settings = {"global": times, "rule_files": ["rules.yml"], "scrape_configs": [job]}
    (folder / "rules.yml").write_text(rules)
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    command = ["prometheus", f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    return subprocess.Popen(command, cwd=folder)


def query(port, text):
    with urlopen(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': text})}") as reply:
        return json.load(reply)["data"]["result"]


def report(port, figure):
    frames, shares = query(port, "sum(janus_device_frames_total)"), query(port, figure)
    if frames and shares:
        state = next((x["metric"]["alertstate"] for x in query(port, "ALERTS")), "quiet")
        print(f"{frames[0]['value'][1]:>6}  {float(shares[0]['value'][1]):6.2f}  {state}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("bundle", "known", "other"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--frames", type=int, default=60, help="Photos of each kind.")
    args = parser.parse_args()
    rules = re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    rules = rules.partition("      - alert: UnknownItems")[0]  # Only the first, Drift.
    rules = re.sub(r"(\d+)m\b", r"\1s", rules)
    figure = re.search(r"expr: >(.*) > ", rules, re.DOTALL)[1]
    port, target = free_port(), free_port()
    with tempfile.TemporaryDirectory() as scratch:
        film(video := Path(scratch, "drift.mp4"), [args.known, args.other], args.frames)
        command = [sys.executable, "-m", "keras_janus", "watch", args.bundle, video, "--live"]
        command += ["--threads=1", f"--metrics-port={target}"]
        with start_prometheus(Path(scratch), rules, port, target) as prometheus:
            try:
                with subprocess.Popen(command, stdout=subprocess.DEVNULL) as watch:
                    print(f"The photos turn after frame {args.frames}.\nFrames  Figure  Alert")
                    while watch.poll() is None:
                        time.sleep(5)
                        report(port, figure)
            finally:
                prometheus.terminate()


if __name__ == "__main__":
    main()
