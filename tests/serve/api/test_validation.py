import collections

import pytest

from tests.support.mutants import check_reply, mutants


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
def test_generated_bad_requests_are_answered_or_refused_in_their_routes_shape(api, seed):
    statuses = collections.Counter()
    for path, body in mutants(seed, 800):
        status, _, text = api.send("POST", path, body)
        check_reply(path, body, status, text)
        statuses[status] += 1
    assert min(statuses[200], statuses[400]) > 80
