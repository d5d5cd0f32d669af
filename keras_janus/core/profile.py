"""A machine's latency model: each stage is a straight line in its input tokens."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from keras_janus.core.geometry import Geometry
from keras_janus.core.plan import Level
from keras_janus.core.schedule import Schedule, engine_token_counts

VERSION = 1
# The stages that take nearly all of a frame. On a quiet machine their R² is above 0.9.
BLOCK_STAGES = ("attend", "mlp")
LEAST_R2 = 0.8


@dataclass(frozen=True)
class Line:
    """`base + slope * tokens`. `r2` is the share of the samples' variance that it explains.

    It is None where there was next to no variance, or the line is no fit.
    """

    base: float = 0.0
    slope: float = 0.0
    r2: float | None = None

    def __call__(self, tokens: float) -> float:
        return max(self.base + self.slope * tokens, 0.0)

    @classmethod
    def fit(cls, tokens: Sequence[float], values: Sequence[float]) -> "Line":
        x, y = np.asarray(tokens, float), np.asarray(values, float)
        slope = np.cov(x, y, bias=True)[0, 1] / x.var() if x.var() else 0.0
        if slope <= 0:
            return cls(float(y.mean()))
        explained = float(slope**2 * x.var() / y.var())
        return cls(float(y.mean() - slope * x.mean()), float(slope), explained)


@dataclass(frozen=True)
class CodecCost:
    """Milliseconds and packet bytes, by tokens sent. Pixels count as no tokens."""

    encode: Line
    decode: Line
    size: Line


@dataclass(frozen=True)
class Profile:
    """Milliseconds for one bundle on one engine and machine.

    `stages` has a line for each kind of stage that the engines report, and for "preprocess". Each
    other network, which is never cut, has one line for all of it, in its cost and not its tokens.
    `error` is the median relative error of whole-frame predictions on runs not used in the fit.
    """

    engine: str
    stages: dict[str, Line]
    image_codecs: dict[str, CodecCost]
    token_codecs: dict[str, CodecCost]
    error: float = 0.0

    @property
    def bad_fits(self) -> dict[str, float]:
        """The R² of each of a block's stages whose times were mostly noise."""
        shares = {kind: self.stages[kind].r2 for kind in BLOCK_STAGES if kind in self.stages}
        return {kind: r2 for kind, r2 in shares.items() if r2 is not None and r2 < LEAST_R2}

    def cumulative_ms(self, schedule: Schedule, geometry: Geometry) -> list[float]:
        """The time from the normalised image to each split point, 0 to N + 1."""
        counts = engine_token_counts(schedule, geometry)
        times, total = [0.0], self.stage_ms("embed", counts[0])
        for block, (before, after) in enumerate(pairwise(counts), 1):
            if geometry.special_only(block):
                total += self.stage_ms("last_attend", before) + self.stage_ms("last_mlp", after)
            else:
                total += self.stage_ms("attend", before) + self.stage_ms("mlp", after)
                total += self.stage_ms("prune", before) if after < before else 0.0
            times.append(total)
        return [*times, total + self.stage_ms("head", counts[-1])]

    def level_ms(self, level: Level) -> float:
        """The time from the resized image to the logits."""
        if level.network.name:
            return self.stage_ms(f"variant {level.network}", level.cost)
        return self.cumulative_ms(level.schedule, level.network.exported)[-1]

    def stage_ms(self, kind: str, tokens: float = 0) -> float:
        return self.stages[kind](tokens) if kind in self.stages else 0.0

    def codec(self, name: str, point: int) -> CodecCost:
        return (self.token_codecs if point else self.image_codecs)[name]

    def slowed(self, factor: float) -> "Profile":
        """The profile of a machine that takes `factor` times as long."""

        def line(old: Line) -> Line:
            return Line(old.base * factor, old.slope * factor, old.r2)

        def costs(old: dict[str, CodecCost]) -> dict[str, CodecCost]:
            return {k: CodecCost(line(c.encode), line(c.decode), c.size) for k, c in old.items()}

        return replace(
            self,
            stages={kind: line(old) for kind, old in self.stages.items()},
            image_codecs=costs(self.image_codecs),
            token_codecs=costs(self.token_codecs),
        )

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Profile":
        """Raises a `ValueError` for whatever is wrong with `data`."""
        if (version := data.get("version")) != VERSION:
            raise ValueError(f"Unknown profile version {version!r}: expected {VERSION}")
        return msgspec.convert(data, cls)
