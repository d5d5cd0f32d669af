"""The policies that the simulator compares."""

from dataclasses import dataclass

from keras_janus.core.defaults import estimated_level
from keras_janus.core.geometry import Geometry
from keras_janus.core.plan import DEFAULT_IMAGE_CODEC
from keras_janus.core.profile import Profile
from keras_janus.core.quality import Accuracy, CodecRecord, Quality
from keras_janus.core.schedule import Schedule, capped
from keras_janus.planning.options import Allowed, Option, Rules, on_edge
from keras_janus.planning.planner import Strategy
from keras_janus.planning.table import PlanTable


@dataclass(frozen=True)
class Policy:
    """One that `is_client` runs as `Client` does. The others are told the link's recent rate,
    take the paper's rule on that, and wait for whatever they sent.
    """

    name: str
    summary: str
    strategy: Strategy
    is_client: bool = False


def all_policies(
    geometry: Geometry, accuracy: Accuracy, edge: Profile, cloud: Profile, has_margins: bool
) -> list[Policy]:
    # The largest constant count that leaves a patch. It gives the paper's 23 and 65.
    count = (geometry.num_tokens - geometry.num_special - 1) // geometry.num_layers
    constant = capped(Schedule([count] * geometry.num_layers), geometry)
    device = on_edge(estimated_level(constant, geometry), geometry)
    raw = device.sent_by(CodecRecord(0, "lzw", Quality()))
    whole = on_edge(accuracy.levels[0], geometry)
    jpeg = whole.sent_by(CodecRecord(0, DEFAULT_IMAGE_CODEC, Quality()))

    def among(local: tuple[Option, ...], *remote: Option) -> Strategy:
        return Strategy(
            Rules(), PlanTable(geometry, Allowed(local, remote, (device,)), edge, cloud)
        )

    def by(rules: Rules, server: bool = True) -> Strategy:
        codecs = [*cloud.image_codecs, *cloud.token_codecs] if server else None
        return Strategy.of(geometry, accuracy, rules, edge, cloud, codecs)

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
    clients = [
        ("edge-only", "The default client with no server", by(Rules(), server=False)),
        ("janus", "The paper's rule with our codecs and fallback", by(Rules("janus"))),
        ("adaptive", "The default client: the least expected loss", by(Rules())),
    ]
    if has_margins:
        unsure = by(Rules(offload="unsure"))
        clients.append(("unsure", "The edge answers first, and sends what it is unsure of", unsure))
    return [*(Policy(*row) for row in baselines), *(Policy(*row, True) for row in clients)]
