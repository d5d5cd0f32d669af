"""The block loop: any stretch of a ViT, under any schedule, on any runtime."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from keras_janus.core.activations import Activations
from keras_janus.core.geometry import Geometry
from keras_janus.core.schedule import Schedule, engine_token_counts
from keras_janus.core.threads import single_blas_thread
from keras_janus.runtime.stages import NamedStages, Stages

_TURN_POLL_SECONDS = 0.002
OnStage = Callable[[str, int], None]


class Engine:
    """Runs networks by name, and the exported model as None. Threads take turns on one file."""

    def __init__(
        self, name: str, models: Mapping[str | None, tuple[Stages[Any], Geometry | None]]
    ) -> None:
        self.name, self.models = name, dict(models)
        self._turns = {id(stages): threading.Lock() for stages, _ in self.models.values()}

    def run(
        self,
        state: Activations,
        schedule: Schedule,
        stop: int | None = None,
        *,
        network: str | None = None,
        interrupt: Callable[[], bool] | None = None,
        on_stage: OnStage | None = None,
    ) -> Activations:
        """Advances `state` to split point `stop`, by default to the logits.

        Args:
            schedule: Capped counts.
            interrupt: Asked after each stage, and while another thread has its turn. Once it is
                true, `state` comes back as it was.
            on_stage: Told each stage's kind and input tokens as soon as it ends.
        """
        return self._advance([state], schedule, stop, network, interrupt, on_stage)[0]

    def finish(self, states: Sequence[Activations], schedule: Schedule) -> list[Activations]:
        """The outputs of frames that were cut at one point under one capped schedule."""
        batches = [states] if self.models[None][0].shared else [[state] for state in states]
        return [x for batch in batches for x in self._advance(batch, schedule)]

    def _advance(
        self,
        frames: Sequence[Activations],
        schedule: Schedule,
        stop: int | None = None,
        network: str | None = None,
        interrupt: Callable[[], bool] | None = None,
        on_stage: OnStage | None = None,
    ) -> Sequence[Activations]:
        stages, geometry = self.models[network]
        end = geometry.edge_only if geometry else 1  # A network without tokens is one step.
        start, stop = frames[0].point, end if stop is None else stop
        if stop <= start:
            return frames
        turn = threading.Lock() if stages.shared else self._turns[id(stages)]
        while not turn.acquire(timeout=_TURN_POLL_SECONDS if interrupt else -1):
            if interrupt and interrupt():
                return frames
        try:
            with single_blas_thread() if schedule.prunes else nullcontext():  # NumPy only merges.
                state = stages.load(frames)
                for kind, tokens, stage, arguments in _steps(
                    stages, geometry, schedule, start, stop, network
                ):
                    if interrupt and interrupt():
                        return frames
                    state = stage(state, *arguments)
                    if on_stage:
                        stages.wait()
                        on_stage(kind, tokens)
                return stages.unload(state, stop)
        finally:
            turn.release()


def _steps(
    stages: Stages[Any],
    geometry: Geometry | None,
    schedule: Schedule,
    start: int,
    stop: int,
    network: str | None,
) -> Iterator[tuple[str, int, Callable[..., Any], tuple[Any, ...]]]:
    """Each stage between two split points: its kind, its input tokens, and the call to make."""
    if geometry is None:
        assert isinstance(stages, NamedStages)
        yield "whole", 0, stages.whole, ()
        return
    counts = engine_token_counts(schedule, geometry)
    if start == 0:
        yield "embed", counts[0], stages.embed, (network,)
    for block in range(start + 1, min(stop, geometry.num_layers) + 1):
        merge, drop = schedule.merge[block - 1], schedule.drop[block - 1]
        last = "last_" * geometry.special_only(block)
        yield f"{last}attend", counts[block - 1], stages.attend, (block,)
        if (merge or drop) and not last:
            yield "prune", counts[block - 1], stages.prune, (merge, drop, schedule.method)
        yield f"{last}mlp", counts[block], stages.mlp, (block,)
    if stop == geometry.edge_only:
        yield "head", counts[-1], stages.head, ()
