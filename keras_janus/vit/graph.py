"""Wiring a ViT's layers into a whole model or a part of one."""

from collections.abc import Sequence
from dataclasses import dataclass

from keras_janus.core.schedule import Schedule
from keras_janus.vit.embedding import PatchEmbedding
from keras_janus.vit.encoder import FeedForward, SelfAttention
from keras_janus.vit.head import ClassifierHead
from keras_janus.vit.shapes import Tensor
from keras_janus.vit.token_pruning import TokenPruning

State = dict[str, Tensor]


@dataclass(frozen=True)
class Parts:
    """The layers that hold a ViT's weights. Pruned and split models share them."""

    embedding: PatchEmbedding
    attentions: Sequence[SelfAttention]
    mlps: Sequence[FeedForward]
    head: ClassifierHead

    def connect(self, state: State, schedule: Schedule, start: int, stop: int) -> State:
        """Carries what crosses split point `start` to what crosses split point `stop`."""
        if start == stop:
            return state
        if start == 0:
            tokens, sizes = self.embedding(state["images"])
        else:
            tokens, sizes = state["tokens"], state["sizes"]
        for block in range(start, min(stop, len(self.mlps))):
            tokens, keys, importance = self.attentions[block](tokens, sizes)
            if schedule.merge[block] or schedule.drop[block]:
                pruning = TokenPruning(
                    schedule.merge[block],
                    schedule.drop[block],
                    self.embedding.num_special,
                    schedule.method,
                    name=f"pruning_{block + 1}",
                )
                tokens, sizes = pruning(tokens, sizes, keys, importance)
            tokens = self.mlps[block](tokens)
        if stop > len(self.mlps):
            return {"logits": self.head(tokens, sizes)}
        return {"tokens": tokens, "sizes": sizes}
