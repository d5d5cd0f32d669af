"""All that the planner knows of accuracy, and the level for a cost."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from keras_janus.core.checks import is_number
from keras_janus.core.defaults import DEFAULT_COSTS, schedule_for_cost
from keras_janus.core.network import Network, Origin
from keras_janus.core.plan import Cascade, Level, Route
from keras_janus.core.quality import EXACT

_SAME_COST = 0.05  # The step between two default costs.


@dataclass(frozen=True)
class Calibration:
    """The exported model's level comes first, and then the others, costliest first.

    `trained_on` has the CRC-32 of the pixels of each image that version 0.2 distilled on.
    """

    levels: tuple[Level, ...]
    routes: tuple[Route, ...]
    cascades: tuple[Cascade, ...] = ()
    trained_on: frozenset[int] = frozenset()

    def only(self, wanted: Callable[[Network], bool]) -> "Calibration":
        """Without what was measured of other networks."""
        cascades = [x for x in self.cascades if wanted(x.first.network)]
        return replace(
            self,
            levels=tuple(level for level in self.levels if wanted(level.network)),
            cascades=tuple(x for x in cascades if wanted(x.second.level.network)),
        )

    def plus(self, levels: Iterable[Level], cascades: Iterable[Cascade] = ()) -> "Calibration":
        """With more levels, or new figures for some, and cascades between those that it has."""
        own, *others = {level.key: level for level in (*self.levels, *levels)}.values()
        keys = {level.key for level in (own, *others)}
        return replace(
            self,
            levels=(own, *sorted(others, key=lambda level: -level.cost)),
            cascades=(*self.cascades, *(x for x in cascades if x.second.level.key in keys)),
        )


def default_levels(networks: Sequence[Network]) -> tuple[Level, ...]:
    """The exported model, which comes first, and a level for each default cost below its own.

    A level is at a lower resolution where the model's family minds that less than merging.
    """
    model, sizes = networks[0], lower_resolutions(networks)
    limits = list(zip(sizes, model.family.lower_costs(model.exported.num_tokens), strict=False))
    levels, least = [Level(model, model.schedule, EXACT)], model.cost(model.schedule)
    for cost in DEFAULT_COSTS:
        if cost < least and (plain := level_within(model, cost)):
            least = plain.cost
            lower = (level_within(size, least) for size, most in limits[::-1] if least <= most)
            levels.append(next(filter(None, lower), plain))
    return tuple(levels)


def lower_resolutions(networks: Sequence[Network]) -> list[Network]:
    """The largest first."""
    found = [network for network in networks if network.origin is Origin.RESIZED]
    return sorted(found, key=lambda network: -network.cost(network.unpruned))


def level_within(network: Network, cost: float) -> Level | None:
    """`network` under the mildest schedule that costs at most `cost`, if there is one."""
    schedule = network.schedule_for(cost)
    return Level.unmeasured(network, schedule) if schedule else None


def below_measured(levels: Sequence[Level]) -> tuple[Level, ...]:
    """`levels`, with each prior worse than every measurement at its cost or above.

    Priors are on ViT-B's scale, on which a model with a sharper head looks worse than it is.
    """

    def lowered(level: Level) -> Level:
        rivals = [x for x in levels if x.quality.known and x.cost > level.cost - _SAME_COST]
        if level.quality.known or level.quality.images or not rivals:
            return level
        prior = level.network.prior(level.schedule)
        loss = prior.loss + max(x.quality.loss for x in rivals)
        return replace(level, quality=replace(prior, loss=loss))

    return tuple(map(lowered, levels))


def level_for_cost(levels: Sequence[Level], cost: float) -> Level:
    """The most accurate of `levels` that costs at most `cost`. The first is the exported model's.

    An unmeasured level of the model itself is fitted to just `cost`. If none is cheap enough, the
    network of the cheapest one that allows it is pruned further.
    """
    model = levels[0].network
    if is_number(cost) and 0 < cost <= 1:
        within = [level for level in levels if level.cost <= cost]
        best = min(within, key=lambda level: level.quality.loss, default=None)
        if best and (best.quality.known or best.network != model):
            return best
        networks = dict.fromkeys(x.network for x in sorted(levels, key=lambda x: x.cost))
        pruned = filter(None, (level_within(network, cost) for network in networks))
        if not best and (further := next(pruned, None)):
            return further
        if not best and len(networks) > 1:
            raise ValueError(
                f"No network of this bundle can be made that cheap. Its cheapest level costs "
                f"{min(level.cost for level in levels):.3g}. Received: cost={cost!r}"
            )
    return Level.unmeasured(model, schedule_for_cost(model.exported, cost))
