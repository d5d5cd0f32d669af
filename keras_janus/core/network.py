"""One of the networks that a bundle holds."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np

from keras_janus.core import defaults
from keras_janus.core.defaults import schedule_within
from keras_janus.core.geometry import Activations, Geometry
from keras_janus.core.quality import Quality
from keras_janus.core.schedule import Schedule, relative_cost, unpruned_work

if TYPE_CHECKING:
    from keras_janus.media.preprocessing import Preprocessing


class Origin(StrEnum):
    """How a network was made."""

    EXPORTED = "exported"
    RESIZED = "resized"  # The exported model's blocks, on a smaller image.
    DISTILLED = "distilled"  # The same, and then trained to imitate it.
    ADDED = "added"  # Another pretrained network, as it is.
    STUDENT = "student"  # Another pretrained network, trained to imitate the exported model.
    FROZEN = "frozen"  # Another pretrained network's features, under a fitted discriminant.


# Networks of these origins share their blocks, and so one file, of this role.
_SHARED_ROLES = {Origin.EXPORTED: "edge", Origin.RESIZED: "edge", Origin.DISTILLED: "distilled"}


@dataclass(frozen=True)
class Network:
    """Only the exported model, whose `name` is None, can be cut or run on a server.

    `preprocessing` gives 8-bit pixels, which are resized again if `image_shape` is smaller.
    `schedule` is the one that it was saved or trained with. A network without tokens has no
    `geometry`, prunes nothing, and states its `multiply_adds`. `exported` is the exported model's
    geometry, of whose work a cost is a share. `source` says what an added network was made from.
    A frozen one has a `weights_hash`, which is the same at any precision.
    """

    name: str | None
    origin: Origin
    image_shape: tuple[int, ...]
    preprocessing: "Preprocessing"
    geometry: Geometry | None
    schedule: Schedule
    exported: Geometry
    family: defaults.Family = defaults.Family()  # noqa: RUF009 (It is frozen.)
    multiply_adds: int = 0
    source: str | None = None
    weights_hash: str | None = None

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name or "exported"

    @property
    def is_separate(self) -> bool:
        """Whether it owes neither its shape nor its preprocessing to the exported model."""
        return self.origin not in _SHARED_ROLES

    @property
    def has_own_weights(self) -> bool:
        """Whether exporting the model again would not bring it back."""
        return self.origin not in (Origin.EXPORTED, Origin.RESIZED)

    @property
    def role(self) -> str:
        """The role of its LiteRT file, from which those of other runtimes are formed."""
        return _SHARED_ROLES.get(self.origin, f"network-{self.name}")

    @property
    def keras_role(self) -> str:
        """The role of its float32 Keras model, which stays on the server's side."""
        return f"keras-{self.name}" if self.has_own_weights else "cloud"

    @property
    def photos_role(self) -> str:
        """The role of the record of the photos that it was trained on."""
        return f"photos-{self.role}"

    @property
    def classes_role(self) -> str:
        """The role of its features for photos of the model's own classes."""
        return f"classes-{self.role}"

    @property
    def unpruned(self) -> Schedule:
        return Schedule([0] * len(self.schedule.merge))

    @property
    def own_cost(self) -> float:
        """Its cost under its own schedule."""
        return self.cost(self.schedule)

    def cost(self, schedule: Schedule) -> float:
        if self.geometry is None:
            return self.multiply_adds / unpruned_work(self.exported)
        return relative_cost(schedule, self.geometry, self.exported)

    def schedule_for(self, cost: float) -> Schedule | None:
        """The mildest schedule under which it costs at most `cost`, if there is one."""
        if self.geometry is None:
            return self.schedule if self.own_cost <= cost else None
        return schedule_within(self.geometry, cost, self.exported)

    def prior(self, schedule: Schedule) -> Quality:
        cost = self.cost(schedule)
        if self.is_separate:
            return defaults.OTHER_NETWORK.then(defaults.usual_quality(cost / self.own_cost))
        if self.origin is Origin.EXPORTED:
            return self.family.merging(cost, self.exported.num_tokens)
        return defaults.usual_quality(min(cost, 0.9))

    def frame(self, pixels: np.ndarray) -> Activations:
        """Its input, from the pixels of its `preprocessing`."""
        return Activations(0, self.preprocessing.normalize_at(pixels, self.image_shape[-3:-1]))


def short_names(variants: Iterable[str | None]) -> dict[str | None, str]:
    """How tables name these networks: by their first two words, if no other starts with those.

    So `mobilenetv3_large_100_ra_in1k` is `mobilenetv3_large`.
    """
    starts = {name: "_".join((name or "exported").split("_")[:2]) for name in variants}
    counts = Counter(starts.values())
    return {name: short if counts[short] == 1 else name or short for name, short in starts.items()}
