"""What is done with one frame."""

from dataclasses import dataclass, field

from keras_janus.core.schedule import Schedule

DEFAULT_TOKEN_CODEC = "quant"
DEFAULT_IMAGE_CODEC = "jpeg90"


@dataclass(frozen=True)
class Plan:
    """Run `point` blocks on the edge under `schedule`, and send the rest of the work in `codec`.

    `codec` is None for edge only. `alpha` is set where the schedule is one of the paper's.
    `variant` names the bundle's lower resolution or distilled model that runs in the model's
    place, on the edge only. `cost` is the plan's share of the unpruned model's work.
    """

    point: int
    schedule: Schedule
    codec: str | None = None
    alpha: float | None = field(default=None, compare=False)
    variant: str | None = None
    cost: float = field(default=1.0, compare=False)
