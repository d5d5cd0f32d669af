"""A bundle as a client holds it. It is read once, and stays the same whatever is written."""

from collections.abc import Collection

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import kind_of_role
from keras_janus.core.activations import Activations
from keras_janus.core.plan import Level
from keras_janus.core.profile import Profile
from keras_janus.edge.options import Rules, allowed_plans, cascade_plans
from keras_janus.edge.planner import Strategy
from keras_janus.edge.remote import ServerInfo
from keras_janus.runtime.codecs import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.runtime.packet import Packets
from keras_janus.teaching.discriminant import DEFAULT_KNOWN_SHARE
from keras_janus.teaching.heads import Prediction, check_known_share
from keras_janus.teaching.learning import read_heads

_NETWORK_KINDS = ("edge", "onnx", "distilled", "network")


class Model:
    """`manifest` describes the networks, and `heads.manifest` the answers that lessons give."""

    def __init__(
        self, bundle: BundleFolder, rules: Rules, known_share: float | None = None
    ) -> None:
        self.known_share = (
            DEFAULT_KNOWN_SHARE if known_share is None else check_known_share(known_share)
        )
        self.bundle = bundle
        self.manifest, self.heads, self.rules = bundle.manifest, read_heads(bundle), rules
        if rules.answers_first and not self.heads.manifest.task.has_classes:
            raise ValueError(
                f"{bundle.folder} holds an embedding model, which has no margin to be unsure by. "
                f"Received: offload={rules.offload!r}, mean_cost={rules.mean_cost}"
            )
        self.calibration = read_calibration(bundle).only(self.heads.may_answer)
        self.packets = Packets(bundle.manifest)

    @property
    def needs_features(self) -> bool:
        """Whether a server's logits alone would miss a lesson."""
        return self.heads.taught and self.manifest.task.has_classes

    def read(self, level: Level, outputs: Activations) -> Prediction:
        return self.heads.answer(level, outputs, self.known_share)

    def has_networks_of(self, bundle: BundleFolder) -> bool:
        """Whether one engine serves both."""
        ours, theirs = (
            manifest.only_files(lambda role: kind_of_role(role) in _NETWORK_KINDS)
            for manifest in (self.manifest, bundle.manifest)
        )
        return ours == theirs

    def strategy(self, edge: Profile, cloud: Profile, codecs: Collection[str] | None) -> Strategy:
        return Strategy.of(self.calibration, self.rules, edge, cloud, codecs)

    def networks_alone(self) -> set[str | None]:
        """The names of those that a device without a server can come to run."""
        if self.rules.answers_first:
            allowed = cascade_plans(self.calibration, self.rules)[0]
        else:
            allowed = allowed_plans(self.calibration, self.rules, None)
        return {plan.variant for plan in (*allowed.local, *allowed.fallbacks)}

    def strategy_for(self, edge: Profile, server: ServerInfo | None) -> Strategy:
        """Until the server is known, the edge's profile and the usual codecs stand in."""
        if server is None:
            usual = [name for name, codec in IMAGE_CODECS.items() if codec.usual]
            return self.strategy(edge, edge, {*usual, *TOKEN_CODECS})
        shared = {*IMAGE_CODECS, *TOKEN_CODECS}.intersection(server.codecs)
        return self.strategy(edge, server.profile, shared)
