"""The features of photos without labels, as a folder or a published model keeps them."""

import hashlib
import io
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

MAX_UNLABELLED = 2000
LOGITS, REGIONS = "logits", "regions"


@dataclass(frozen=True, eq=False)
class Unlabelled:
    """The oldest photo comes first. No picture is kept, so another model cannot use these.

    Attributes:
        photos: Each one's `photo_id`.
        columns: Each network's features, by its `weights_id`, a classifier's `LOGITS`, and the
            `REGIONS` that were seen, with zeros for a photo that was seen as it is.
    """

    photos: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    columns: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.photos)

    @classmethod
    def load(cls, content: bytes) -> "Unlabelled":
        columns = dict(np.load(io.BytesIO(content)))
        return cls(columns.pop("photos"), columns)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"photos": self.photos, **dict(sorted(self.columns.items()))}

    @cached_property
    def digest(self) -> str:
        regions = self.columns.get(REGIONS, np.empty(0)).astype("<f4")
        return hashlib.sha256(self.photos.astype("<i8").tobytes() + regions.tobytes()).hexdigest()

    def only(self, wanted: np.ndarray) -> "Unlabelled":
        return Unlabelled(self.photos[wanted], {k: x[wanted] for k, x in self.columns.items()})

    def plus(self, later: "Unlabelled") -> "Unlabelled":
        """The latest `MAX_UNLABELLED`. The earlier ones go if they lack a network of `later`."""
        if not len(later):
            return self
        if not later.columns.keys() <= self.columns.keys():
            return later.only(np.arange(len(later))[-MAX_UNLABELLED:])
        earlier = self.only(~np.isin(self.photos, later.photos))
        columns = {k: np.concatenate([earlier.columns[k], x]) for k, x in later.columns.items()}
        both = Unlabelled(np.concatenate([earlier.photos, later.photos]), columns)
        return both.only(np.arange(len(both))[-MAX_UNLABELLED:])
