"""One frame's answer."""

from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from keras_janus.core.plan import Cut
from keras_janus.core.task import TASKS, OutputKind


@dataclass(frozen=True)
class Result:
    """What `Client.classify` returns.

    Attributes:
        plan: The plan that the frame set out on. When answering first, the plan of the answer.
        answered_by: "edge" or "cloud".
        fallback: The edge-only plan that answered in the place of the server, or of a plan that
            was not in time, if one did.
        late: Whether `latency_ms` is past the frame's deadline.
        stages_ms: The time of each stage that ran, from "preprocess", "plan", "edge", "encode",
            "network", "cloud", "wait", "standby", "fallback" and "second_pass".
        cost: The work of all of the frame's passes, as a share of the unpruned exported model's.
        expected_agreement: The share of calibration's images on which the plan that answered
            agreed with the exported model, or None if that has not been measured.
        sure: In a cascade, whether the answer's margin reaches the threshold.
        unknown: Whether the frame is like none of the classes, or None if the bundle cannot tell.
            `label` is the likeliest class even so.
        features: What the answering network's classifier read, or None if its file or server is
            of a release that gave none.
        model: A short hash of all that decides answers, lessons too.
        region: In a stream with `regions`, the name of the one that this answers.
        seconds: In a stream, the frame's time.
        reused: In a stream, whether the scene was still and the last answer stands in.
        dropped: In a live stream, the frames passed over since the last result.
        age_ms: In a live stream, the time since the frame arrived.

    >>> import keras_janus as kj
    >>> result = kj.Client("bundle/").classify("cat.jpg")
    >>> isinstance(result, kj.Result), result.top(1)[0]["label"] == result.label
    (True, True)
    """

    logits: np.ndarray = field(repr=False)
    plan: Cut
    answered_by: str
    latency_ms: float
    late: bool = False
    bytes_sent: int = 0
    stages_ms: dict[str, float] = field(default_factory=dict)
    fallback: Cut | None = None
    _labels: tuple[str, ...] | None = field(default=None, repr=False)
    _: KW_ONLY
    output_kind: OutputKind = "softmax"
    cost: float = 0.0
    expected_agreement: float | None = None
    sure: bool | None = None
    unknown: bool | None = None
    features: np.ndarray | None = field(default=None, repr=False)
    model: str = ""
    region: str | None = None
    seconds: float | None = None
    reused: bool = False
    dropped: int = 0
    age_ms: float | None = None

    @property
    def embedding(self) -> np.ndarray | None:
        """An embedding model's vector, or None for a classifier."""
        return None if TASKS[self.output_kind].has_classes else self.logits

    @property
    def index(self) -> int | None:
        """The likeliest class, or None for an embedding model."""
        return int(self.logits.argmax()) if self.embedding is None else None

    @property
    def label(self) -> str | None:
        return None if self.index is None else self._name(self.index)

    def top(self, count: int = 5) -> list[dict[str, int | str | float]]:
        """The likeliest classes, each with its `label`, `index` and `probability`."""
        if self.embedding is not None:
            return []
        shares = TASKS[self.output_kind].scores(self.logits)
        return [
            {"label": self._name(i), "index": i, "probability": float(shares[i])}
            for i in np.argsort(-self.logits, kind="stable")[:count].tolist()
        ]

    def _name(self, index: int) -> str:
        return self._labels[index] if self._labels else str(index)
