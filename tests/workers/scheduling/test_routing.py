from workers.scheduling.routing import Router

ROUTES = [
    {"pool": "a", "weight": 2, "max_size": 10},
    {"pool": "b", "weight": 1, "max_size": 10},
    {"pool": "c", "weight": 1, "max_size": 100},
]


def test_weights_are_exact_and_spread_evenly():
    router = Router(ROUTES)
    assert "".join(router.pool_for(10, bool) for _ in range(6)) == "abaaba"


def test_a_request_takes_the_tightest_route_that_fits_and_can_serve():
    router = Router(ROUTES)
    assert router.pool_for(11, bool) == "c"
    assert router.pool_for(1, "c".__eq__) == "c"
    assert router.pool_for(101, bool) is None
