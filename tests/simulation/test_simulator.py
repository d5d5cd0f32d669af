import json

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.core.plan import Calibration, Route
from keras_janus.core.quality import EXACT
from keras_janus.evaluation.simulator import Policy, Simulator
from keras_janus.evaluation.trace import Trace
from tests.planning.support import DEFAULTS, JPEG_BYTES, strategy

TIMES = 3000 + 250.0 * np.arange(60)


class KnownSizes:
    samples = (None,)

    def size(self, _image, plan):
        return JPEG_BYTES.get(plan.codec, 40_000)


def replay(rates, falls_back=True, rtts=None, plans=None, deadline=160, times=TIMES):
    """Each rate lasts three seconds, and the frames start with the second."""
    trace = Trace([3000] * len(rates), rates, rtts or [20] * len(rates))
    policy = Policy("adaptive", "", plans or strategy(), falls_back)
    return Simulator(policy, KnownSizes(), trace, deadline, 1.0).run([times])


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


@pytest.mark.parametrize("falls_back", [True, False])
def test_a_link_faster_than_the_first_probe_shows_is_found(falls_back):
    """The image fits only at 25 Mbit/s or more."""
    plans = strategy(calibration=Calibration(DEFAULTS.levels, (Route(0, "jpeg95", EXACT, 3e5),)))
    assert replay([500] * 6, falls_back, plans=plans)[-1].sent
    assert not any(frame.sent for frame in replay([8] * 6, falls_back, plans=plans))


def test_a_round_trip_that_rises_for_good_is_learnt():
    """Taken for a thin link, the longer round trip would be answered with coarser pictures."""
    rtts, times = [20, 20, *[110] * 7], 3000 + 250.0 * np.arange(80)
    frames = replay([200] * 9, rtts=rtts, deadline=170, plans=strategy(edge=0.3), times=times)
    assert {frame.answer.codec for frame in frames[-8:]} <= {"jpeg95", "jpeg90"}


@pytest.mark.parametrize("falls_back", [True, False])
def test_the_planner_does_not_see_the_future(falls_back):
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
    dead.write_text("s mbps\n0 0\n0 0\n1 0\n1 0\n1 0\n")
    options = ["--images", tmp_path / "list.csv", "--deadline-ms", 500, "--frames", 24, "--json"]
    traces = ["--trace", dead, "--trace", tmp_path / "missing.txt"]
    done = cli(
        "simulate", tiny_bundle, *traces, *options, "--report", tmp_path / "r.html", status=1
    )
    results = {row["policy"]: row for row in map(json.loads, done.stdout.splitlines())}
    assert (results["adaptive"]["missed"], results["adaptive"]["correct_on_time"]) == (0, 0.75)
    assert (results["cloud-jpeg"]["missed"], results["cloud-jpeg"]["correct_on_time"]) == (1, 0)
    assert results["edge-only"]["edge_share"] == results["cloud-jpeg"]["image_share"] == 1
    assert (results["unsure"]["missed"], results["unsure"]["server_ms_per_frame"]) == (0, 0)
    assert (results["adaptive"]["agreement"], results["adaptive"]["trace_mean_mbps"]) == (1, 0)
    assert "Several rows have each time" in done.stderr
    assert "missing.txt" in done.stderr
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;dead" in page
    assert "<b>" not in page
    assert "http" not in page.partition("base64")[0]


def test_without_labels_or_images_and_with_an_input_as_the_report(
    cli, tiny_bundle, photos, tmp_path
):
    trace = tmp_path / "link.csv"
    trace.write_text(text := "time (s),rate (Mbit/s)\n0,20\n1,20\n")
    command = ["simulate", tiny_bundle, "--trace", trace, "--deadline-ms", 100, "--frames", 4]
    table = cli(*command, "--images", photos).stdout
    assert "Agreement" in table
    assert "Accuracy" not in table
    assert "edge-only" in table
    assert "--images" in cli(*command, status=1).stderr
    with pytest.raises(ValueError, match="overwrite"):
        kj.Bundle(tiny_bundle).simulate(
            trace=trace, deadline_ms=100, latency_only=True, report=trace
        )
    assert trace.read_text() == text
