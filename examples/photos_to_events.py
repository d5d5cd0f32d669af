"""From a folder of photos to events on a broker: five items give five events.

    mosquitto -p 1883 &
    python examples/photos_to_events.py photos/ mqtt://127.0.0.1:1883 [--bundle BUNDLE]

`photos/` has a folder for each class. Up to eight photos of each are taught to SigLIP, or to a copy
of `--bundle`. A drawn counter stands in for the camera, and five photos that were not taught are
put on its left half in turn. It needs the extras `mqtt` and `video`.
"""

import argparse
import itertools
import json
import queue
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import av
import numpy as np
from paho.mqtt.client import CallbackAPIVersion, Client
from PIL import Image, ImageOps

SIDE, FPS = 256, 10
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
rng = np.random.default_rng(0)


def keras_janus(*arguments):
    print("$ keras-janus", *arguments, flush=True)
    command = [sys.executable, "-m", "keras_janus", *map(str, arguments)]
    if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        sys.exit(status)


def counter(light=150):
    return rng.normal(light, 2, (SIDE, SIDE, 3)).astype(np.uint8)


def gather(photos, lessons):
    """Fills `lessons`, and gives the photo of each class that it left out."""
    (lessons / "empty").mkdir(parents=True)
    for light in range(110, 190, 10):
        Image.fromarray(counter(light)).save(lessons / "empty" / f"{light}.jpg")
    left_out = []
    for folder in sorted(photos.glob("[!.]*/")):
        paths = sorted(x for x in folder.glob("[!.]*") if x.suffix.lower() in SUFFIXES)
        if len(paths) > 1 and folder.name != "empty":
            left_out.append(paths.pop())
            (lessons / folder.name).mkdir()
            for path in paths[:: max(len(paths) // 8, 1)][:8]:
                shutil.copy(path, lessons / folder.name)
    return left_out or sys.exit(f"{photos} needs a folder of photos for each class")


def film(items, path):
    """Each item stays for two seconds, and the counter is then bare for one."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, width=2 * SIDE, height=SIDE)
        for item in items:
            photo = ImageOps.exif_transpose(Image.open(item)).convert("RGB").resize((SIDE, SIDE))
            for left in [np.asarray(photo)] * 2 * FPS + [counter() for _ in range(FPS)]:
                frame = av.VideoFrame.from_ndarray(np.hstack([left, counter()]), format="rgb24")
                container.mux(stream.encode(frame))
        container.mux(stream.encode())


def subscribe(broker, topic):
    """Stands in for the till, the database or whatever else wants the events."""
    address, messages = urlsplit(broker), queue.Queue()
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_connect = lambda *_: client.subscribe(
        [(f"{topic}/events", 1), (f"{topic}/availability", 1)]
    )
    client.on_message = lambda _client, _data, message: messages.put(message.payload.decode())
    try:
        client.connect(address.hostname, address.port or 1883)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot reach the broker: {error}. Start one, and give mqtt://HOST:PORT")
    client.loop_start()
    return messages


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("photos", type=Path)
parser.add_argument("broker", help="mqtt://HOST:PORT, with no password")
parser.add_argument("--bundle", type=Path)
args = parser.parse_args()
topic = f"example/{uuid.uuid4().hex[:8]}"
messages = subscribe(args.broker, topic)

with tempfile.TemporaryDirectory() as scratch:
    bundle, lessons, video = (Path(scratch, name) for name in ("bundle", "lessons", "counter.mp4"))
    items = list(itertools.islice(itertools.cycle(gather(args.photos, lessons)), 5))
    film(items, video)
    if args.bundle:
        shutil.copytree(args.bundle, bundle)
    else:
        keras_janus("export", "google/siglip-base-patch16-224", "--out", bundle)
    keras_janus("teach", bundle, "--images", lessons)
    url = f"{args.broker.rstrip('/')}/{topic}"
    looking = ["--region", "plate=0,0,0.5,1", "--skip-unchanged", "--ignore", "empty"]
    keras_janus("watch", bundle, video, *looking, "--events", "--mqtt", url)

print("On the counter:", *(item.parent.name for item in items))
while (text := messages.get(timeout=30)) != "offline":
    if text != "online":
        event = json.loads(text)
        label = event["label"] or f"unknown, nearest {event['top'][0]['label']}"
        print(f"From the broker: {event['kind']} {label} at {event['seconds']:.1f} s")
