from keras_janus.core.defaults import default_accuracy
from keras_janus.core.geometry import Geometry
from keras_janus.core.profile import CodecCost, Line, Profile
from keras_janus.core.schedule import Schedule
from keras_janus.planning.options import Rules, build_menu
from keras_janus.planning.scheduler import Scheduler

# Pooling the patches keeps the last block like the others, so sums by hand stay simple.
BASE = Geometry(12, 197, 1, 768, 3072, pools_patches=True)
JPEG_BYTES = {"jpeg95": 30_000, "jpeg90": 17_000, "jpeg75": 11_000, "jpeg50": 7_000}
TOKEN_BYTES = 340


def profile(ms_per_token):
    stages = {"attend": Line(0, ms_per_token / 2), "mlp": Line(0, ms_per_token / 2)}
    images = {name: CodecCost(Line(), Line(), Line(size)) for name, size in JPEG_BYTES.items()}
    return Profile(
        "test", stages, images, {"quant": CodecCost(Line(), Line(), Line(0, TOKEN_BYTES))}
    )


def scheduler(edge=0.1, cloud=0.005, **rules):
    """By default the edge takes 236 ms unpruned, and the cloud 12."""
    menu = build_menu(BASE, Schedule([0] * 12), default_accuracy(BASE), Rules(**rules))
    return Scheduler(BASE, menu, profile(edge), profile(cloud))
