import json

import numpy as np
import pytest

from keras_janus.core.plan import Plan
from keras_janus.core.schedule import Schedule
from keras_janus.datasets.trace import Trace
from keras_janus.planning.options import Menu, Option
from keras_janus.planning.scheduler import Scheduler
from keras_janus.simulation.policies import Policy
from keras_janus.simulation.simulator import Simulator
from tests.planning.support import BASE, JPEG_BYTES, profile, scheduler

TIMES = 3000 + 250.0 * np.arange(60)


class KnownSizes:
    samples = (None,)

    def size(self, _image, plan):
        return JPEG_BYTES.get(plan.codec, 40_000)


def replay(rates, falls_back=True):
    """Each rate lasts three seconds, and the frames start with the second."""
    trace = Trace([3000] * len(rates), rates, [20] * len(rates))
    policy = Policy("adaptive", "", Menu((), ()), falls_back)
    return Simulator(policy, scheduler(), KnownSizes(), trace, 160, 1.0).run([TIMES])


def test_latency_by_hand():
    frame = replay([20] * 6)[-1]
    assert (frame.plan.point, frame.plan.codec) == (0, "jpeg95")
    assert frame.latency_ms == pytest.approx(1 + 20 + 30_300 / 2500 + 12 * 197 * 0.005)


def test_an_outage_costs_no_deadline_only_with_the_fallback():
    rates = [20, 20, 0, 0, 20, 20]
    frames = replay(rates)
    assert max(frame.latency_ms for frame in frames) <= 160
    assert [frames[i].answer.point for i in (5, 20, 59)] == [0, 13, 0]
    assert max(frame.latency_ms for frame in replay(rates, falls_back=False)) > 5000


def test_a_baseline_knows_a_link_faster_than_a_probe_can_show():
    whole = Schedule([0] * 12)
    edge, megabyte = Option(Plan(13, whole)), Option(Plan(0, whole, "jpeg95"), size=1e6)
    menu = Menu((edge, megabyte), (edge,))
    planner = Scheduler(BASE, menu, profile(0.06), profile(0.005))
    trace, mixed = Trace.steady(500, 20), Policy("mixed", "", menu)
    frames = Simulator(mixed, planner, KnownSizes(), trace, 160, 1.0).run([TIMES])
    assert {frame.plan for frame in frames} == {megabyte.plan}


@pytest.mark.parametrize("falls_back", [True, False])
def test_the_scheduler_does_not_see_the_future(falls_back):
    steady, failing = replay([20] * 6, falls_back), replay([20, 20, 0, 0, 0, 0], falls_back)
    first_dead = int(np.searchsorted(TIMES, 6000))
    assert steady[:first_dead] == failing[:first_dead]
    assert steady[first_dead].plan == failing[first_dead].plan
    assert steady[first_dead].answer != failing[first_dead].answer


def test_the_command_and_its_report(cli, tiny_model, tiny_bundle, photos, tmp_path):
    paths = sorted(photos.iterdir())
    answers = np.argmax(tiny_model(tiny_model.preprocess(paths)), axis=1)
    labels = (answers + (np.arange(12) < 3)) % 7
    rows = [f"{path},{label}" for path, label in zip(paths, labels, strict=True)]
    (tmp_path / "list.csv").write_text("\n".join(["file,label", *rows]))
    dead = tmp_path / "<b>dead.txt"
    dead.write_text("0 0\n1 0\n")
    options = ["--images", tmp_path / "list.csv", "--deadline-ms", 500, "--frames", 24, "--json"]
    traces = ["--trace", dead, "--trace", tmp_path / "missing.txt"]
    done = cli(
        "simulate", tiny_bundle, *traces, *options, "--report", tmp_path / "r.html", status=1
    )
    results = {row["policy"]: row for row in map(json.loads, done.stdout.splitlines())}
    assert (results["adaptive"]["missed"], results["adaptive"]["correct_on_time"]) == (0, 0.75)
    assert (results["cloud-jpeg"]["missed"], results["cloud-jpeg"]["correct_on_time"]) == (1, 0)
    assert "ambiguous" in done.stderr
    assert "missing.txt" in done.stderr
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;dead" in page
    assert "<b>" not in page
    assert "http" not in page.partition("base64")[0]
