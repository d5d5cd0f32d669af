"""Running any stretch of a ViT, under any schedule, from a bundle's one TFLite file."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from keras_janus.core.activations import Activations
from keras_janus.core.geometry import Geometry
from keras_janus.core.schedule import Schedule
from keras_janus.core.threads import resolve_threads, single_blas_thread
from keras_janus.runtime.reduction import Evidence, Moves, apply_moves, choose_moves


class EdgeEngine:
    """Calls the file's stages on LiteRT, pruning between them. Threads take turns."""

    name = "litert"

    def __init__(self, path: Path, geometry: Geometry, threads: int | None = None) -> None:
        self.geometry = geometry
        self.threads = resolve_threads(threads)
        interpreter = Interpreter(model_path=str(path), num_threads=self.threads)
        names = interpreter.get_signature_list()
        self._stages = {name: interpreter.get_signature_runner(name) for name in names}
        self._lock = threading.Lock()

    def run(
        self,
        state: Activations,
        schedule: Schedule,
        stop: int | None = None,
        *,
        interrupt: Callable[[], bool] | None = None,
        on_stage: Callable[[str, int], None] | None = None,
        on_moves: Callable[[Moves], None] | None = None,
    ) -> Activations:
        """Advances `state` to split point `stop`, by default to the logits.

        Args:
            schedule: Capped counts.
            interrupt: Asked before each block. Once it is true, the state so far is returned.
            on_stage: Told each stage's kind and input tokens as soon as it ends.
            on_moves: Told each block's pruning.
        """
        geometry = self.geometry
        stop = geometry.edge_only if stop is None else stop
        if stop <= state.point:
            return state
        done = on_stage or (lambda _kind, _tokens: None)
        tokens, sizes = state.values, state.sizes
        with self._lock, single_blas_thread():
            for block in range(state.point + 1, min(stop, geometry.num_layers) + 1):
                if interrupt and interrupt():
                    return Activations(block - 1, tokens, sizes)
                if block == 1:
                    tokens = self._stages["embed"](images=tokens[None])["tokens"]
                    sizes = np.ones(len(tokens), np.float32)
                    done("embed", len(tokens))
                count = len(tokens)
                attended = self._stages[f"attend_{block}"](tokens=tokens, sizes=sizes)
                tokens = attended["tokens"]
                merge, drop = schedule.merge[block - 1], schedule.drop[block - 1]
                special_only = "keys" not in attended
                done("last_attend" if special_only else "attend", count)
                if special_only:
                    sizes = sizes[: len(tokens)]
                elif merge or drop:
                    evidence = Evidence(attended["keys"], attended["importance"], sizes)
                    moves = choose_moves(
                        evidence, geometry.num_special, merge, drop, schedule.method
                    )
                    tokens, sizes = apply_moves(tokens, sizes, moves)
                    done("prune", count)
                    if on_moves:
                        on_moves(moves)
                tokens = self._stages[f"mlp_{block}"](tokens=tokens)["tokens"]
                done("last_mlp" if special_only else "mlp", len(tokens))
            if stop < geometry.edge_only:
                return Activations(stop, tokens, sizes)
            logits = self._stages["head"](tokens=tokens, sizes=sizes)["logits"]
            done("head", len(tokens))
        return Activations(stop, logits)

    def finish(
        self,
        states: Sequence[Activations],
        schedule: Schedule,
        on_stage: Callable[[str, int], None] | None = None,
    ) -> np.ndarray:
        """The logits of each frame. With this, a server can use LiteRT as its engine too."""
        return np.stack([self.run(state, schedule, on_stage=on_stage).values for state in states])
