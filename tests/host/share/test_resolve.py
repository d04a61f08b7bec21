"""Which versions the hosts are to hold, on written listings."""

import pytest

from launcher.host.share.resolve import HOLD, resolve
from launcher.host.share.saves import UNNUMBERED, step_of
from launcher.host.share.versions import DELETED, Listing, Rejection, Version


def file(writer, time, save="", size=10_000, over=None, **fields):
    replaces = {**over.replaces, over.writer: over.time} if over else {}
    earlier = over.save if over else ""
    return Version(writer, time, size, replaces, time, writer, save=save, earlier_save=earlier, **fields)


def times(*hosts, moment="interrupted", now=10, busy=()):
    """The time of each file that the hosts are to have."""
    listings = [Listing(versions, busy) for versions in hosts]
    wanted = resolve(listings, moment, now, 3).wanted
    return {name: version.time for name, version in wanted.items() if version.exists}


SHARDS = {f"c/shard{rank}.pt": file(writer, 1, "first") for rank, writer in enumerate("abc")}


def rewritten(*ranks):
    """Each host's files, after these have written their shards again."""
    names = list(SHARDS)
    return [
        {**SHARDS, **({name: file("abc"[rank], 2, over=SHARDS[name])} if rank in ranks else {})}
        for rank, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    ("name", "step"),
    {
        "o/checkpoint-20/a": 20,
        "c/ckpt_step5_rank1.pt": 5,
        "c/17/a": 17,
        "c/17/ckpt_1.pt": 17,
        "c/model_3.pt": 3,
        "runs/42/checkpoint-20/a": 20,
        "runs/42/step_20.pt": 20,
        "lr0.1_epochs3/checkpoint-20/a": 20,
        "step-20/ckpt_1.pt": 20,
        "c/__1_0.distcp": UNNUMBERED,
    }.items(),
)
def test_a_step_number_is_read_from_the_path(name, step):
    assert step_of(name) == step


def test_hosts_get_the_union_and_the_newest():
    assert times({"x": file("a", 1), "y": file("a", 1)}, {"x": file("b", 2)}, {}) == {"x": 2, "y": 1}


@pytest.mark.parametrize("fields", [{"whole": False}, {"size": 5000}])
def test_a_torn_file_takes_its_whole_save_back_to_the_copy(fields):
    old = {"model": file("a", 1, "s"), "optim": file("a", 1, "s")}
    new = {"model": file("a", 2, over=old["model"]), "optim": file("a", 2, over=old["optim"], **fields)}

    assert times(new, old) == {"model": 1, "optim": 1}
    assert times(new, old, moment="running") == {}
    assert times(new, old, moment="succeeded") == {"model": 2, "optim": 2}


def test_shards_count_only_when_every_host_has_written_its_own():
    assert set(times(*rewritten(0, 1, 2)).values()) == {2}
    assert times(*rewritten(0, 1)) == dict.fromkeys(SHARDS, 1)
    assert times(*rewritten(0, 1, 2)[:2], {}) == dict.fromkeys(SHARDS, 1)  # the third host came back empty


@pytest.mark.parametrize("pattern", ["c/ckpt_{}.pt", "model_{}.pt"])
def test_shards_whose_ranks_read_like_steps_are_still_one_save(pattern):
    def steps(*ranks):
        hosts = [{pattern.format(name[-4]): each for name, each in files.items()} for files in rewritten(*ranks)]
        return list(times(*hosts).values())

    assert (steps(0, 1), steps(0, 1, 2)) == ([1, 1, 1], [2, 2, 2])


def test_a_save_that_only_its_writer_held_is_not_mixed_with_an_older_one():
    first = {"model": file("a", 1, "one"), "optim": file("a", 1, "one")}
    second = {name: file("a", 2, "two", over=version) for name, version in first.items()}

    assert times({**second, "model": file("a", 3, over=second["model"], whole=False)}, first) == dict.fromkeys(first, 1)


def test_a_save_that_lacks_a_file_is_dropped_with_its_pointer_and_the_old_one_is_not_deleted():
    old = {name: file("a", 1, "s") for name in ("c/step1/model", "c/step1/state", "c/latest")}
    gone = {name: file("a", 3, size=DELETED, over=old[name]) for name in ("c/step1/model", "c/step1/state")}
    new = {**gone, "c/step2/model": file("a", 2), "c/latest": file("a", 2, over=old["c/latest"])}

    assert times(new, old) == dict.fromkeys(old, 1)
    assert times({**new, "c/step2/state": file("a", 2)}, old).keys() == {"c/step2/model", "c/step2/state", "c/latest"}


def test_an_old_save_whose_deletion_was_cut_short_is_restored():
    old = {name: file("a", 1, "s") for name in ("c/step1/model", "c/step1/state")}
    half = {**old, "c/step1/model": file("a", 3, size=DELETED, over=old["c/step1/model"])}

    assert times(half, old) == dict.fromkeys(old, 1)
    assert "c/step1/model" not in resolve([Listing(half), Listing(old)], "running", 10, 3).wanted
    assert resolve([Listing(half), Listing(old)], "running", 4 + HOLD, 3).wanted["c/step1/model"].size == DELETED


@pytest.mark.parametrize("rest", [["c/step1/state"], []])  # a supervisor that was killed may have missed a deletion
def test_a_deletion_is_not_decided_while_a_host_is_absent(rest):
    old = {name: file("a", 1, "s") for name in ("c/step1/model", "c/step1/state")}
    own = {name: old[name] for name in rest} | {"c/step1/model": file("a", 3, size=DELETED, over=old["c/step1/model"])}

    alone = resolve([Listing(own)], "interrupted", 10, 3, all_here=False)

    assert (list(alone.wanted), alone.rejected) == ([], {})
    assert times(own, old) == dict.fromkeys(old, 1)


def shards(step, ranks, save=""):
    return {f"c/sh/step-{step}/rank{rank}.pkl": file("abc"[rank], step, save) for rank in ranks}


@pytest.mark.parametrize(
    "other", [{"c/step-3/model.pkl": file("a", 0, "old")}, {"c/sh/step-3/scores.bin": file("a", 3)}]
)
def test_another_file_with_the_same_step_does_not_hide_a_missing_shard(other):
    whole = {**shards(1, range(3), "one"), **shards(2, range(3), "two")}

    assert not times({**whole, **other, **shards(3, range(2))}).keys() & shards(3, range(2)).keys()


def test_a_save_is_not_accepted_while_a_host_that_writes_a_shard_is_absent():
    old = shards(1, range(3), "one")
    gone = {name: file("a", 3, size=DELETED, over=old[name]) for name in list(old)[1:]}
    present = [Listing({**old, **gone, **shards(2, [0])}), Listing({**old, **shards(2, [1])})]

    assert resolve(present, "interrupted", 10, 3, all_here=False) == ({}, {})
    assert times(*(each.versions for each in present), {}).keys() == old.keys()


def test_another_experiments_saves_do_not_make_a_whole_one_look_incomplete():
    other = {f"c/step-{step}/model.pkl": file("a", 0, f"old{step}") for step in (1, 2)}
    whole = {**shards(1, range(3), "one"), **shards(2, range(3), "two"), **shards(3, range(3))}

    assert times({**other, **whole}).keys() == other.keys() | whole.keys()


def test_a_save_may_span_two_folders():
    old = {f"c/{part}/step_{step}.pt": file("a", step, f"s{step}") for part in ("model", "optim") for step in (1, 2)}

    assert times({**old, "c/model/step_3.pt": file("a", 3)}).keys() == old.keys()


def test_a_first_checkpoint_needs_the_files_that_its_own_format_names():
    own = {"c/__0_0.distcp": file("a", 1), "c/.metadata": file("a", 1, needs=("c/__0_0.distcp", "c/__1_0.distcp"))}

    assert times(own, {}) == {}


def test_a_running_job_holds_a_save_while_any_of_it_changes_and_a_doubtful_one_for_a_while():
    assert times(*rewritten(0, 1, 2), moment="running", busy=("c/meta",)) == {}
    assert "c/shard0.pt" not in times(*rewritten(0), moment="running")
    assert times(*rewritten(0), moment="running", now=3 + HOLD)["c/shard0.pt"] == 2


def test_a_deletion_does_not_take_a_version_that_its_host_never_saw():
    old = file("a", 1, "s")

    assert times({"x": file("a", 3, size=DELETED, over=old)}, {"x": file("b", 2, over=old)}) == {"x": 2}


def test_a_rejection_holds_when_its_reason_has_gone():
    hosts = rewritten(0, 1)
    reasons = resolve([Listing(each) for each in hosts], "interrupted", 9, 3).rejected
    rejected = tuple(Rejection(*key, reason) for key, reason in reasons.items())

    wanted = resolve([Listing(SHARDS, rejected=rejected), Listing(hosts[1])], "succeeded", 9, 3).wanted

    assert {version.time for version in wanted.values()} == {1}
