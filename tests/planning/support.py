from dataclasses import replace

from keras_janus.bundle.calibration import default_calibration
from keras_janus.core.geometry import Geometry
from keras_janus.core.network import Network, Origin
from keras_janus.core.plan import Level
from keras_janus.core.profile import CodecCost, Line, Profile
from keras_janus.core.quality import Quality
from keras_janus.core.schedule import Schedule
from keras_janus.edge.estimates import Exchange
from keras_janus.edge.options import Rules
from keras_janus.edge.planner import Planner
from keras_janus.edge.strategy import Strategy
from keras_janus.media.preprocessing import Preprocessing

# Pooling the patches keeps the last block like the others, so sums by hand stay simple.
BASE = Geometry(12, 197, 1, 768, 3072, pools_patches=True)
MODEL = Network(
    None, Origin.EXPORTED, (224, 224, 3), Preprocessing((224, 224)), BASE, Schedule([0] * 12), BASE
)
DEFAULTS = default_calibration((MODEL,))
SMALL = replace(MODEL, name="small", origin=Origin.ADDED, geometry=None, multiply_adds=217_000_000)
WITH_SMALL = DEFAULTS.plus([Level(SMALL, SMALL.schedule, Quality(0.82, 0.6, 400, 0.79))])
JPEG_BYTES = {"jpeg95": 30_000, "jpeg90": 17_000, "jpeg75": 11_000, "jpeg50": 7_000}
TOKEN_BYTES = 340


def profile(ms_per_token):
    stages = {"attend": Line(0, ms_per_token / 2), "mlp": Line(0, ms_per_token / 2)}
    stages["variant small"] = Line(100 * ms_per_token)
    images = {name: CodecCost(Line(), Line(), Line(size)) for name, size in JPEG_BYTES.items()}
    return Profile(
        "test", stages, images, {"quant": CodecCost(Line(), Line(), Line(0, TOKEN_BYTES))}
    )


def strategy(edge=0.1, cloud=0.005, calibration=DEFAULTS, codecs=(*JPEG_BYTES, "quant"), **rules):
    """By default the edge takes 236 ms unpruned and 10 for `SMALL`, and the cloud 12."""
    return Strategy.of(calibration, Rules(**rules), profile(edge), profile(cloud), codecs)


def connected(rtt_ms=20, padded_ms=22):
    planner = Planner()
    planner.probed(0, Exchange(0, rtt_ms), Exchange(8192, padded_ms))
    return planner
