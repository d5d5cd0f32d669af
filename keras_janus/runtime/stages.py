"""What the block loop needs of a runtime, and that interface for one that runs named stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from keras_janus.core.activations import Activations
from keras_janus.runtime.reduction import Evidence, Moves, apply_moves, choose_moves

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
