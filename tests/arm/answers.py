"""`answers.py BUNDLE FOLDER ALPHA...` prints the machine, and the photos' results at each alpha."""

import json
import platform
import sys
from pathlib import Path

import keras_janus as kj


def answers(bundle, folder, alpha):
    with kj.Client(bundle, runtime="litert", threads=2, alpha=alpha) as client:
        results = [client.classify(path) for path in sorted(Path(folder).rglob("*.png"))]
    return {"labels": [x.label for x in results], "logits": [x.logits.tolist() for x in results]}


if __name__ == "__main__":
    bundle, folder, *alphas = sys.argv[1:]
    print(json.dumps([platform.machine(), *(answers(bundle, folder, float(x)) for x in alphas)]))
