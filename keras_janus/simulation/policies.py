"""The policies that the simulator compares."""

from dataclasses import dataclass

from keras_janus.codecs.registry import IMAGE_CODECS
from keras_janus.core.plan import DEFAULT_IMAGE_CODEC, Calibration, Cascade, Level, Plan, Route
from keras_janus.core.profile import Profile
from keras_janus.core.schedule import Schedule, capped
from keras_janus.planning.options import Allowed, CascadeTable, Rules, standby_plan
from keras_janus.planning.strategy import Strategy

_USUAL_MEAN_COST = 0.125


@dataclass(frozen=True)
class Policy:
    """One that `is_client` runs as `Client` does. The others are told the link's recent rate,
    take the paper's rule on that, and wait for whatever they sent. One that has answered first
    waits until the deadline.
    """

    name: str
    summary: str
    strategy: Strategy
    is_client: bool = False


def all_policies(
    calibration: Calibration,
    edge: Profile,
    cloud: Profile,
    has_margins: bool,
    mean_cost: float | None = None,
) -> list[Policy]:
    def image_as(codec: str) -> Route:
        return Route(0, codec, IMAGE_CODECS[codec].prior)

    whole = Plan(calibration.levels[0])
    model, geometry = whole.level.network, whole.level.network.exported
    # The largest constant count that leaves a patch. It gives the paper's 23 and 65.
    count = (geometry.num_tokens - geometry.num_special - 1) // geometry.num_layers
    device = Plan(
        Level.unmeasured(model, capped(Schedule([count] * geometry.num_layers), geometry))
    )
    raw, jpeg = device.sent_by(image_as("lzw")), whole.sent_by(image_as(DEFAULT_IMAGE_CODEC))

    def among(local: tuple[Plan, ...], *remote: Plan, threshold: float = 0) -> Strategy:
        after = {x: (Cascade(x.level, threshold, jpeg),) for x in local if threshold}
        return Strategy(Rules(), Allowed(local, remote, (device,)), edge, cloud, after)

    def by(rules: Rules, server: bool = True) -> Strategy:
        codecs = [*cloud.image_codecs, *cloud.token_codecs] if server else None
        return Strategy.of(calibration, rules, edge, cloud, codecs)

    paper, merging = "The paper's baseline", f"merging {count} tokens a block"
    baselines = [
        ("device-only", f"{paper}: all on the edge, {merging}", among((device,))),
        ("cloud-only", f"{paper}: raw pixels by LZW, {merging}", among((), raw)),
        ("mixed", f"{paper}: the faster of those two", among((device,), raw)),
        ("cloud-jpeg", "A JPEG of quality 90 to the unpruned model", among((), jpeg)),
        ("mixed-jpeg", "The faster of device-only and cloud-jpeg", among((device,), jpeg)),
        (
            "janus-paper",
            "The paper's system: least alpha, LZW, no fallback",
            by(Rules("janus", codec="lzw")),
        ),
    ]
    if small := standby_plan(calibration, Rules(), whole):
        baselines.append(("small", "The small network alone", among((small,))))
    if small and has_margins:
        usual = max(mean_cost or _USUAL_MEAN_COST, 2 * small.cost)
        threshold = CascadeTable(calibration).by_cost(usual, small.cost).threshold
        asking = among((small,), jpeg, threshold=threshold)
        baselines.append(("small-jpeg", "It sends the frames that it is unsure of", asking))
    clients = [
        ("edge-only", "The default client with no server", by(Rules(), server=False)),
        ("janus", "The paper's rule with our codecs and fallback", by(Rules("janus"))),
        ("adaptive", "The default client: the least expected loss", by(Rules())),
    ]
    if has_margins:
        unsure = by(Rules(offload="unsure"))
        clients.append(("unsure", "The edge answers first, and sends what it is unsure of", unsure))
    if has_margins and mean_cost:
        summary = f"The cascade of mean cost {mean_cost:g}"
        clients.append(("cascade", summary, by(Rules(mean_cost=mean_cost))))
    return [*(Policy(*row) for row in baselines), *(Policy(*row, True) for row in clients)]
