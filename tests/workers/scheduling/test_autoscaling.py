import random
from dataclasses import replace
from itertools import pairwise

import pytest

from workers.scheduling.autoscaling import Autoscaler, Demand, capacity_per_s
from workers.scheduling.knobs import Knobs
from workers.scheduling.profile import Point, Profile

IDLE = Demand(arrivals=0, backlog=0, capacity_per_s=100)


def counts(rates, start=1, knobs=None, **demand):
    """One look a second at a pool whose replicas each serve 100 requests/s."""
    autoscaler = Autoscaler(start)
    return [
        autoscaler.decide(now_s, knobs or Knobs(), replace(IDLE, arrivals=rate, **demand))
        for now_s, rate in enumerate(rates)
    ]


def test_capacity_is_at_the_largest_batch_that_fits_the_slo():
    profile = Profile([Point(1, 5), Point(64, 68)])
    assert capacity_per_s(profile, 64, slo_ms=40) == pytest.approx(16 / 0.020)
    assert capacity_per_s(profile, 6, slo_ms=40) == pytest.approx(6 / 0.010)
    assert capacity_per_s(profile, 64, slo_ms=1) == pytest.approx(2 / 0.006)


def test_it_goes_up_within_seconds_and_down_after_the_cooldown():
    seen = counts([0] * 10 + [200] * 20 + [0] * 120)
    assert (seen[9], seen[14]) == (1, 3)  # 200 / (100 * 0.7), rounded up.
    assert (seen[119], seen[125]) == (3, 1)


@pytest.mark.parametrize("cooldown_s", [0, 90])
def test_a_load_that_hovers_at_a_threshold_moves_the_count_once(cooldown_s):
    rng = random.Random(0)
    rates = [round(140 + 8 * (-1) ** (second // 100) + rng.gauss(0, 5)) for second in range(1000)]
    seen = counts(rates, start=2, knobs=Knobs(scale_cooldown_s=cooldown_s))[10:]
    assert sum(a != b for a, b in pairwise(seen)) <= 1
    assert seen[-1] == 3


def test_a_backlog_that_clears_before_a_replica_could_start_adds_none():
    assert counts([50] * 10, backlog=1016)[-1] == 3
    assert counts([50] * 10, backlog=1016, start_up_s=60)[-1] == 1


def test_no_replica_is_stopped_before_it_has_started():
    seen = counts([0, 1000] + [0] * 70, knobs=Knobs(scale_cooldown_s=0), start_up_s=60)
    assert (seen[1], seen[60], seen[62]) == (3, 3, 1)


def test_the_twins_count_replaces_the_headroom_but_never_undercuts_the_rate():
    steady = [180] * 200
    assert [counts(steady, twin_replicas=n)[-1] for n in (None, 1, 2, 5)] == [3, 2, 2, 5]
    assert counts(steady, start=4, twin_replicas=2)[-1] == 2


def test_knobs_and_cost_caps_bound_it_at_once():
    assert counts([5000] * 9, start=8, knobs=Knobs(max_replicas=2)) == [2] * 9
    assert counts([5000] * 9, affordable_replicas=3)[-1] == 3
    assert counts([0], knobs=Knobs(min_replicas=2), affordable_replicas=1) == [2]


def test_with_no_profile_it_stays_at_the_minimum():
    assert counts([5000] * 9, capacity_per_s=None) == [1] * 9
