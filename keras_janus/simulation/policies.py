"""The policies that the simulator compares."""

from dataclasses import dataclass

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.plan import DEFAULT_IMAGE_CODEC, Plan
from keras_janus.core.quality import Accuracy
from keras_janus.core.schedule import Schedule, capped
from keras_janus.planning.options import Menu, Option, Rules, build_menu


@dataclass(frozen=True)
class Policy:
    """One that `falls_back` is run as `Client` runs it. The others are told the link's recent
    rate, plan with no headroom, and wait for whatever they sent.
    """

    name: str
    summary: str
    menu: Menu
    falls_back: bool = False


def all_policies(manifest: Manifest, accuracy: Accuracy) -> list[Policy]:
    geometry = manifest.geometry
    # The largest constant count that leaves a patch. It gives the paper's 23 and 65.
    count = (geometry.num_tokens - geometry.num_special - 1) // geometry.num_layers
    constant = capped(Schedule([count] * geometry.num_layers), geometry)
    device = Option(Plan(geometry.edge_only, constant))
    raw = Option(Plan(0, constant, "lzw"))
    jpeg = Option(Plan(0, manifest.schedule, DEFAULT_IMAGE_CODEC))

    def among(*options: Option) -> Menu:
        return Menu(options, (device,))

    def menu(rules: Rules) -> Menu:
        return build_menu(geometry, manifest.schedule, accuracy, rules)

    merging = f"merging {count} tokens a block"
    return [
        Policy("device-only", f"The paper's baseline: all on the edge, {merging}", among(device)),
        Policy("cloud-only", f"The paper's baseline: raw pixels by LZW, {merging}", among(raw)),
        Policy("mixed", "The paper's baseline: the faster of those two", among(device, raw)),
        Policy("cloud-jpeg", "A JPEG of quality 90 to the unpruned model", among(jpeg)),
        Policy("mixed-jpeg", "The faster of device-only and cloud-jpeg", among(device, jpeg)),
        Policy(
            "janus-paper",
            "The paper's system: least alpha, LZW, no fallback",
            menu(Rules("janus", codec="lzw")),
        ),
        Policy(
            "janus", "The paper's rule with our codecs and fallback", menu(Rules("janus")), True
        ),
        Policy("adaptive", "The default: the most accurate plan in time", menu(Rules()), True),
    ]
