"""What a bundle says about itself."""

from dataclasses import asdict, dataclass
from typing import Any

from keras_janus.core.geometry import Geometry
from keras_janus.core.outputs import OutputKind, default_kind
from keras_janus.core.schedule import Schedule, capped
from keras_janus.media.preprocessing import Preprocessing

FORMAT = "keras-janus-bundle"
VERSION = 1


class BundleError(ValueError):
    """A folder that is not a usable bundle."""


@dataclass(frozen=True)
class StoredFile:
    name: str
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """The contents of `manifest.json`.

    `model_hash` covers the architecture, the preprocessing and the float weights, so an int8
    device and a float32 server of one model agree on it. `files` maps a role ("edge", "cloud",
    "calibration", "codec") to a file in the folder.
    """

    model_hash: str
    architecture: dict[str, Any]
    geometry: Geometry
    preprocessing: Preprocessing
    schedule: Schedule
    labels: tuple[str, ...] | None
    num_outputs: int
    quantize: str | None
    files: dict[str, StoredFile]
    output_kind: OutputKind = "softmax"

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.architecture["image_shape"])

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        geometry = Geometry(**data["geometry"])
        return cls(
            model_hash=data["model_hash"],
            architecture=data["architecture"],
            geometry=geometry,
            preprocessing=Preprocessing(**data["preprocessing"]),
            schedule=capped(Schedule(**data["schedule"]), geometry),
            labels=data["labels"] and tuple(data["labels"]),
            num_outputs=data["num_outputs"],
            quantize=data["quantize"],
            files={role: StoredFile(**entry) for role, entry in data["files"].items()},
            output_kind=data.get("output_kind")
            or default_kind(data["architecture"]["num_classes"]),
        )
