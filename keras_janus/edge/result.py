"""One frame's answer."""

from dataclasses import dataclass, field

import numpy as np

from keras_janus.core.clock import Stopwatch
from keras_janus.core.plan import Plan


@dataclass(frozen=True)
class Result:
    """What `Client.classify` returns.

    Attributes:
        plan: The plan that the frame set out on.
        answered_by: "edge" or "cloud".
        fallback: The edge-only plan that gave the answer in the server's place, if one did.
        late: Whether `latency_ms` is past the frame's deadline.
        stages_ms: The time of each stage that ran, from "preprocess", "plan", "edge", "encode",
            "network", "cloud", "wait" and "fallback".
    """

    logits: np.ndarray = field(repr=False)
    plan: Plan
    answered_by: str
    latency_ms: float
    late: bool = False
    bytes_sent: int = 0
    stages_ms: dict[str, float] = field(default_factory=dict)
    fallback: Plan | None = None
    _labels: tuple[str, ...] | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        watch: Stopwatch,
        labels: tuple[str, ...] | None,
        logits: np.ndarray,
        plan: Plan,
        answered_by: str = "edge",
        bytes_sent: int = 0,
        fallback: Plan | None = None,
    ) -> "Result":
        """The result of a frame that ends now."""
        latency = watch.elapsed_ms
        late = watch.deadline_ms is not None and latency > watch.deadline_ms
        stages = watch.stages_ms
        return cls(logits, plan, answered_by, latency, late, bytes_sent, stages, fallback, labels)

    @property
    def index(self) -> int:
        return int(self.logits.argmax())

    @property
    def label(self) -> str:
        return self._name(self.index)

    def top(self, count: int = 5) -> list[dict[str, int | str | float]]:
        """The likeliest classes, each with its `label`, `index` and `probability`."""
        odds = np.exp(self.logits - self.logits.max(), dtype=np.float64)
        shares = odds / odds.sum()
        return [
            {"label": self._name(i), "index": i, "probability": float(shares[i])}
            for i in np.argsort(-self.logits, kind="stable")[:count].tolist()
        ]

    def _name(self, index: int) -> str:
        return self._labels[index] if self._labels else str(index)
