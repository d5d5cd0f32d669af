"""The block loop: any stretch of a ViT, under any schedule, on any runtime's stages."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from keras_janus.core.geometry import Activations, Geometry
from keras_janus.core.schedule import Schedule, engine_token_counts
from keras_janus.core.threads import single_blas_thread
from keras_janus.runtime.reduction import Evidence, Moves, apply_moves, choose_moves

_TURN_POLL_SECONDS = 0.002

OnStage = Callable[[str, int], None]
State = TypeVar("State")
# Runs one of a file's stages on its named inputs. The outputs may be views that hold only until
# that stage runs again.
Runner = Callable[[str, dict[str, np.ndarray]], dict[str, np.ndarray]]


class Stages(Protocol[State]):
    """A model's stages on one runtime. `State` is that runtime's own form of some frames.

    Stages that are `shared` take several frames at once, and calls from several threads.
    """

    shared: bool

    def load(self, frames: Sequence[Activations]) -> State: ...
    def embed(self, state: State, network: str | None) -> State: ...
    def attend(self, state: State, block: int) -> State: ...
    def prune(self, state: State, merge: int, drop: int, method: str) -> State: ...
    def mlp(self, state: State, block: int) -> State: ...
    def head(self, state: State) -> State: ...
    def unload(self, state: State, point: int) -> list[Activations]: ...

    def wait(self) -> None:
        """Returns once all that was started has been computed."""


@dataclass
class StageState:
    """One frame on its way through `NamedStages`."""

    values: np.ndarray
    sizes: np.ndarray
    positions: np.ndarray | None = None
    evidence: Evidence | None = None
    features: np.ndarray | None = None


def embedding_stage(network: str | None) -> str:
    return f"embed_{network}" if network else "embed"


class NamedStages:
    """The stages of an exported file, with pruning in NumPy between them.

    `on_moves`, if set, is told each block's pruning.
    """

    shared = False
    on_moves: Callable[[Moves], None] | None = None

    def __init__(self, run: Runner, special: int) -> None:
        self.run, self._special = run, special

    def load(self, frames: Sequence[Activations]) -> StageState:
        (frame,) = frames
        return StageState(frame.values, frame.sizes, frame.positions)

    def embed(self, state: StageState, network: str | None) -> StageState:
        found = self.run(embedding_stage(network), {"images": state.values[None]})
        tokens = found["tokens"]
        return StageState(tokens, np.ones(len(tokens), np.float32), found.get("positions"))

    def attend(self, state: StageState, block: int) -> StageState:
        sizes, positions = state.sizes, state.positions
        inputs = {"tokens": state.values, "sizes": sizes}
        if positions is not None:
            inputs["positions"] = positions
        found = self.run(f"attend_{block}", inputs)
        tokens = found["tokens"]
        if "keys" in found:
            evidence = Evidence(found["keys"], found["importance"], sizes)
            return StageState(tokens, sizes, positions, evidence)
        count = len(tokens)
        return StageState(tokens, sizes[:count], None if positions is None else positions[:count])

    def prune(self, state: StageState, merge: int, drop: int, method: str) -> StageState:
        assert state.evidence is not None
        moves = choose_moves(state.evidence, self._special, merge, drop, method)
        if self.on_moves:
            self.on_moves(moves)
        pruned = StageState(*apply_moves(state.values, state.sizes, moves))
        if state.positions is not None:
            pruned.positions = apply_moves(state.positions, state.sizes, moves)[0]
        return pruned

    def mlp(self, state: StageState, block: int) -> StageState:
        tokens = self.run(f"mlp_{block}", {"tokens": state.values})["tokens"]
        return StageState(tokens, state.sizes, state.positions)

    def head(self, state: StageState) -> StageState:
        found = self.run("head", {"tokens": state.values, "sizes": state.sizes})
        return StageState(found["logits"], state.sizes[:0], features=found.get("features"))

    def whole(self, state: StageState) -> StageState:
        found = self.run("whole", {"pixels": state.values[None]})
        return StageState(found["logits"].reshape(-1), state.sizes, features=found.get("features"))

    def unload(self, state: StageState, point: int) -> list[Activations]:
        positions = None if state.positions is None else state.positions.copy()
        features = None if state.features is None else state.features.flatten()
        return [Activations(point, state.values.copy(), state.sizes, positions, features)]

    def wait(self) -> None:
        pass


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
