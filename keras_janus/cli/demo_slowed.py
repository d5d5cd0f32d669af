"""A stand-in for a slower device."""

import time
from dataclasses import replace
from typing import Any

from keras_janus.core.activations import Activations
from keras_janus.core.clock import now_ms
from keras_janus.core.profile import Profile
from keras_janus.edge.client import Client
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.profiles import edge_engine


def slowed_client(*args: Any, slowdown: float, **kwargs: Any) -> Client:
    """A client whose stages last `slowdown` times what this machine's profile says, by sleeping."""

    def load_engine(*args: Any, **kwargs: Any) -> tuple[Engine, Profile]:
        engine, profile = edge_engine(*args, **kwargs)
        slowed = replace(profile, stages=profile.slowed(slowdown).stages)
        return _SlowedEngine(engine, slowed), slowed

    return Client(*args, **kwargs, load_engine=load_engine)


class _SlowedEngine(Engine):
    def __init__(self, engine: Engine, profile: Profile) -> None:
        super().__init__(engine.name, engine.models)
        self._profile = profile

    def run(self, *args: Any, **kwargs: Any) -> Activations:
        due_ms = now_ms()

        def dawdle(kind: str, tokens: int) -> None:
            nonlocal due_ms
            whole = f"variant {kwargs.get('network')}"
            due_ms += self._profile.stage_ms(whole if kind == "whole" else kind, tokens)
            time.sleep(max(due_ms - now_ms(), 0) / 1e3)

        return super().run(*args, **kwargs, on_stage=dawdle)
