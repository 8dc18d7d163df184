import math
import re

from offramp import JobState, JobStatus, RunStatus
from offramp.report.chart import Point, line_chart
from offramp.report.curves import curves
from offramp.report.markup import render


def test_a_long_curve_is_thinned_and_keeps_its_spikes_and_its_marks():
    values = {4321: 9.0, 7777: -9.0}
    points = [Point(x, values.get(x, 0), f"at {x}", "best" * (x == 55)) for x in range(10_000)]
    drawn = set(re.findall(r"at (\d+)", line_chart({"loss": points}, "step")))

    assert {"0", "55", "4321", "7777", "9999"} <= drawn
    assert len(drawn) < 400


def test_a_curve_parts_launches_and_sets_bad_steps_apart():
    def job(launch, step, loss, state=JobState.SUCCEEDED):
        return JobStatus(
            f"{launch}{step}", "run", state, step=step, metrics={"loss": loss}, launch=launch
        )

    jobs = [job("a", 1, 0.99995), job("a", 2, math.nan), job("a", 3, 9, JobState.FAILED)]
    jobs += [job("resumed", 4, 2), job("b", 1, 5), job("b", None, 5), job("b", 2, 4)]
    run = RunStatus("run", "loss", "min", None, None, {}, {"best": "a1"}, None)
    page = render(curves(run, jobs))

    assert [len(each.split()) for each in re.findall('points="(.*?)"', page)] == [2, 2]
    assert page.count('class="bad"') == 2
    assert all(text in page for text in (">step<", "best: 0.99995", "1 without a step"))
