"""Running plans over images, and scoring them against a reference."""

from collections.abc import Sequence

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.activations import Activations
from keras_janus.core.plan import Plan
from keras_janus.core.quality import Quality
from keras_janus.core.schedule import Schedule
from keras_janus.datasets.image_lists import Sample
from keras_janus.runtime.engine import EdgeEngine
from keras_janus.wire.packet import Packets


class Bench:
    """One bundle's engine, standing in for both the edge and the cloud."""

    def __init__(self, manifest: Manifest, engine: EdgeEngine) -> None:
        self.manifest, self.geometry, self.engine = manifest, manifest.geometry, engine

    def frame(self, sample: Sample) -> Activations:
        return Activations(0, self.manifest.preprocessing.normalize(sample.pixels))

    def logits(self, samples: Sequence[Sample], schedule: Schedule) -> np.ndarray:
        return np.stack([self.engine.run(self.frame(s), schedule).values for s in samples])

    def through_codecs(
        self, samples: Sequence[Sample], packets: Packets, plans: Sequence[Plan]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Logits and mean packet bytes for each of `plans`, which differ only in their codec."""
        point, schedule = plans[0].point, plans[0].schedule
        logits, sizes = [], []
        for sample in samples:
            cut = self.engine.run(self.frame(sample), schedule, point)
            sent = [packets.write(plan, sample.pixels, cut) for plan in plans]
            logits.append(self.engine.finish([packets.read(p)[1] for p in sent], schedule))
            sizes.append([len(packet) for packet in sent])
        return np.swapaxes(logits, 0, 1), np.mean(sizes, axis=0)


def quality_of(logits: np.ndarray, reference: np.ndarray) -> Quality:
    ours, theirs = _log_softmax(logits), _log_softmax(reference)
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
    agreement = (logits.argmax(axis=1) == reference.argmax(axis=1)).mean()
    return Quality(float(agreement), max(float(divergence), 0.0))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
