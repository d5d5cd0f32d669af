import subprocess
import sys
import types
from pathlib import Path

import pytest

from keras_janus.core.network import Origin
from keras_janus.training.planning import replaced_by_distill

ORIGINS = {
    None: Origin.EXPORTED,
    "160x160": Origin.RESIZED,
    "distilled-160x160": Origin.DISTILLED,
    "distilled-144x144": Origin.DISTILLED,
    "small": Origin.ADDED,
    "student_small": Origin.STUDENT,
}


@pytest.mark.parametrize(
    ("student", "replaced"),
    [
        (None, ["distilled-160x160", "distilled-144x144"]),
        ("someone/Small", ["student_small"]),
        (Path("models/small.KERAS"), ["student_small"]),
        (types.SimpleNamespace(name="small"), ["student_small"]),
        ("someone/smaller", []),
    ],
)
def test_what_distill_would_replace_is_known_from_names(student, replaced):
    networks = [types.SimpleNamespace(name=name, origin=origin) for name, origin in ORIGINS.items()]
    assert [x.name for x in replaced_by_distill(networks, student)] == replaced
    assert replaced_by_distill(networks[:2], student) == []


def test_planning_does_not_load_keras():
    code = "import sys, keras_janus.training.planning; sys.exit('keras' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
