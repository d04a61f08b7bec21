from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.serve.sampling import NOT_A_NUMBER
from launcher.serve.scheduler import PIECE, Request, Scheduler
from launcher.serve.step import Step

END = 0


def scheduler(stages=2, max_batch=8, cache_tokens=10_000):
    return Scheduler(stages=stages, max_batch=max_batch, cache_tokens=cache_tokens, end_tokens=frozenset({END}))


def follower(tokens):
    """Stands in for a model: it depends on every token and on their order."""
    return hash(tuple(tokens)) % 97


def alone(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(follower(tokens))
        if tokens[-1] == END:
            break
    return tokens[len(request.prompt) :]


@settings(deadline=None, max_examples=150, database=None)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 300), st.integers(1, 100)), min_size=1, max_size=10),
    stages=st.integers(1, 4),
    max_batch=st.integers(1, 8),
    cache_tokens=st.integers(400, 900),
    cancelled=st.dictionaries(st.integers(0, 40), st.integers(0, 9), max_size=3),
)
def test_every_request_gets_its_own_answer_within_the_cache_and_leaves_nothing(
    lengths, stages, max_batch, cache_tokens, cancelled
):
    plan = scheduler(stages, max_batch, cache_tokens)
    requests = [Request(n, list(range(n + 1, n + 1 + length)), most) for n, (length, most) in enumerate(lengths)]
    for request in requests:
        plan.add(request)
    caches, flying, answers = {}, deque(), {request.number: [] for request in requests}
    for turn in range(100_000):
        if turn in cancelled:
            plan.cancel(cancelled[turn])
            answers.pop(cancelled[turn], None)
        while step := plan.next_step():
            for sequence in step.release:
                caches.pop(sequence, None)
            for row in step.rows:
                assert len(caches.setdefault(row.sequence, [])) == row.position
                caches[row.sequence] += row.tokens
            assert sum(map(len, caches.values())) <= cache_tokens
            assert len(caches) <= max_batch
            flying.append(Step(step.rows, chosen=[follower(caches[r.sequence]) for r in step.rows if r.sampling]))
        if not flying:
            break
        assert len(flying) <= stages
        for output in plan.complete(flying.popleft()):
            answers[output.request].append(output.token)
    assert answers == {number: alone(requests[number]) for number in answers}
    assert (caches, plan.running, plan.waiting) == ({}, 0, 0)


def test_answers_are_spread_over_as_many_batches_as_there_are_stages():
    plan = scheduler(stages=3, max_batch=9)
    for number in range(9):
        plan.add(Request(number, [1, 2], 10))
    plan.complete(Step(plan.next_step().rows, chosen=[5] * 9))
    assert [len(step.rows) for step in iter(plan.next_step, None)] == [3, 3, 3]


def test_a_long_prompt_fills_all_stages_and_shares_its_steps_with_an_answer():
    plan = scheduler()
    plan.add(Request(0, [1], 10))
    plan.add(Request(1, [1] * (3 * PIECE), 10))
    assert [[len(row.tokens) for row in step.rows] for step in iter(plan.next_step, None)] == [[1, PIECE], [PIECE]]


def test_when_the_cache_is_full_the_youngest_request_starts_over_later_with_its_tokens():
    plan = scheduler(stages=1, cache_tokens=20)
    plan.add(Request(0, [1] * 9, 3))
    plan.add(Request(1, [2] * 9, 3))
    fed = []
    while step := plan.next_step():
        fed.append([(row.position, row.tokens) for row in step.rows])
        plan.complete(Step(step.rows, chosen=[5] * len(step.rows)))
    assert fed[2:] == [[(10, [5])], [(0, [2] * 9 + [5, 5])], []]


def test_each_way_to_end_is_named():
    plan = scheduler()
    for number in range(4):
        plan.add(Request(number, [1, 2], 1 + number))
    outputs = plan.complete(Step(plan.next_step().rows, chosen=[5, END, NOT_A_NUMBER, 5]))
    assert [output.finish for output in outputs] == ["length", "stop", "error", None]
