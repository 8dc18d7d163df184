import re

from offramp.report.chart import Point, line_chart


def test_a_long_curve_is_thinned_and_keeps_its_spikes_and_its_marks():
    values = {4321: 9.0, 7777: -9.0}
    points = [Point(x, values.get(x, 0), f"at {x}", "best" * (x == 55)) for x in range(10_000)]
    drawn = set(re.findall(r"at (\d+)", line_chart({"loss": points}, "step")))

    assert {"0", "55", "4321", "7777", "9999"} <= drawn
    assert len(drawn) < 400
