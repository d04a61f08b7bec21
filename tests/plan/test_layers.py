import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.contract.errors import ConfigError, Refused
from launcher.plan.layers import RUNTIME, Room, Sizes, split_layers

GB = 10**9
EVEN = Sizes(layers=(GB,) * 12, embedding=0, head=0, shared=0, cache=1000)


def rooms(*gigabytes, layers=None):
    pinned = layers or [None] * len(gigabytes)
    return [Room(f"h{n}", int(RUNTIME + size * GB), pinned[n]) for n, size in enumerate(gigabytes)]


def counts(split):
    return [len(layers) for layers in split.layers]


def test_layers_follow_free_memory():
    assert counts(split_layers(EVEN, rooms(10, 20, 30), 100)) == [2, 4, 6]


def test_the_rank_with_a_large_head_gets_fewer_layers():
    assert counts(split_layers(Sizes((GB,) * 12, 0, 4 * GB, 0, 1), rooms(20, 20), 100)) == [8, 4]


def test_a_rank_that_copies_its_head_needs_room_for_both():
    sizes = Sizes((GB,), 0, 2 * GB, 0, 1)
    assert counts(split_layers(sizes, [Room("a", RUNTIME + 4 * GB)], 100)) == [1]
    with pytest.raises(Refused, match=r"would need 5\.6 GB"):
        split_layers(sizes, [Room("a", RUNTIME + 4 * GB, copies_head=True)], 100)


def test_a_set_number_of_layers_is_kept_and_the_others_share_the_rest():
    assert counts(split_layers(EVEN, rooms(50, 10, 50, layers=[None, 8, None]), 100)) == [2, 8, 2]


def test_the_cache_gets_half_of_what_the_tightest_rank_has_left():
    assert split_layers(EVEN, rooms(6.06, 6.6), 1000).cache_tokens == 1000 + 4500


def test_a_model_that_cannot_fit_is_refused_with_the_numbers():
    with pytest.raises(Refused) as refusal:
        split_layers(EVEN, rooms(4, 6), 2048)
    assert refusal.value.findings[0].message == (
        "the model does not fit, with 12.0 GB of weights and a context of 2,048 tokens: "
        "h0 would need 5.6 GB for 5 layers and has 4.6 GB; h1 would need 7.6 GB for 7 layers and has 6.6 GB"
    )


@pytest.mark.parametrize("layers", [[5, 5], [12, None], [7, 7], [0, None]])
def test_layers_that_do_not_add_up_are_refused(layers):
    with pytest.raises(ConfigError, match="`layers`"):
        split_layers(EVEN, rooms(50, 50, layers=layers), 100)


def test_more_ranks_than_layers_are_refused():
    with pytest.raises(Refused, match="12 layers, too few for 13 ranks"):
        split_layers(EVEN, rooms(*[50] * 13), 100)


@settings(deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=4, max_size=8), st.lists(st.integers(0, 30), min_size=1, max_size=4))
def test_every_layer_is_placed_once_whenever_any_split_fits(layers, free):
    def fits(bounds):
        return all(sum(layers[a:b]) <= room for (a, b), room in zip(itertools.pairwise(bounds), free, strict=True))

    sizes = Sizes(tuple(size * GB for size in layers), 0, 0, 0, 0)
    cuts = itertools.combinations(range(1, len(layers)), len(free) - 1)
    if not any(fits([0, *cut, len(layers)]) for cut in cuts):
        with pytest.raises(Refused):
            split_layers(sizes, rooms(*free), 1)
        return
    split = split_layers(sizes, rooms(*free), 1)
    assert [layer for own in split.layers for layer in own] == list(range(len(layers)))
    assert all(split.layers)
    assert fits([0, *(own.stop for own in split.layers)])
