from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.serve.limits import Limits
from launcher.serve.request import Failure, GenerationRequest, Sampling
from launcher.serve.scheduler import Scheduler
from launcher.serve.step import Choice, Layout, Step

END, CHUNK, BLOCK = 0, 32, 4


def scheduler(stages=2, max_batch=8, cache_tokens=10_000, keep_tokens=10_000, speculate=True):
    layout = Layout(cache_tokens // BLOCK, BLOCK, cache_tokens, max_batch)
    return Scheduler(Limits(stages, max_batch, layout, CHUNK, keep_tokens, speculate), frozenset({END}))


def follower(tokens):
    """Stands in for a model. It depends on every token and on their order, and mostly repeats itself."""
    mixed = hash(tuple(tokens))
    return tokens[-3] if len(tokens) > 2 and mixed % 7 else mixed // 7 % 5


def alone(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(follower(tokens))
        if tokens[-1] == END:
            break
    return tokens[len(request.prompt) :]


class Pool:
    """Stands in for a stage. Like real keys, what a slot holds depends on all that its sequence could read."""

    def __init__(self, model=follower):
        self.slots, self.model, self.sequences = {}, model, set()

    def run(self, step):
        self.sequences = (self.sequences | {new.sequence for new in step.admit}) - set(step.release)
        for source, target, count in step.copies:
            self.slots.update({(target, index): self.slots[source, index] for index in range(count)})
        chosen = []
        for row in step.rows:
            places = [(row.blocks[position // BLOCK], position % BLOCK) for position in range(row.end)]
            text = [self.slots[place][-1] for place in places[: row.position]] + row.tokens
            assert all(self.slots[places[end]] == text[: end + 1] for end in range(row.position))
            self.slots.update({places[end]: text[: end + 1] for end in range(row.position, row.end)})
            chosen += [Choice(self.model(text[: end + 1])) for end in range(row.end - row.logits, row.end)]
        return Step(step.rows, chosen=chosen)


def answer(plan, pool, *prompts, most=3):
    """Returns the outputs and the steps."""
    outputs, steps = [], []
    for number, prompt in enumerate(prompts):
        plan.add(GenerationRequest(number, prompt, most))
    while step := plan.next_step():
        steps.append(step)
        outputs += plan.complete(pool.run(step))
    return outputs, steps


@settings(deadline=None, max_examples=150, database=None, derandomize=True)
@given(
    asked=st.lists(
        st.tuples(st.integers(0, 50), st.lists(st.integers(1, 2), min_size=1, max_size=10), st.integers(1, 40)),
        min_size=1,
        max_size=10,
    ),
    stages=st.integers(1, 4),
    max_batch=st.integers(1, 8),
    cache_tokens=st.integers(100, 300),
    keep_tokens=st.sampled_from([0, 20, 1000]),
    cancelled=st.dictionaries(st.integers(0, 40), st.integers(0, 9), max_size=3),
)
def test_every_request_gets_its_own_answer_within_the_cache_and_leaves_nothing(
    asked, stages, max_batch, cache_tokens, keep_tokens, cancelled
):
    plan, pool = scheduler(stages, max_batch, cache_tokens, keep_tokens), Pool()
    requests = [GenerationRequest(n, [3] * shared + own, most) for n, (shared, own, most) in enumerate(asked)]
    for request in requests:
        plan.add(request)
    flying, answers = deque(), {request.number: [] for request in requests}
    for turn in range(100_000):
        if turn in cancelled:
            plan.cancel(cancelled[turn])
            answers.pop(cancelled[turn], None)
        while step := plan.next_step():
            flying.append(pool.run(step))
            assert len(pool.sequences) <= max_batch
        if not flying:
            break
        assert len(flying) <= stages
        for output in plan.complete(flying.popleft()):
            answers[output.request].append(output.token)
    assert answers == {number: alone(requests[number]) for number in answers}
    assert all(block < cache_tokens // BLOCK for block, _ in pool.slots)
    assert (pool.sequences, plan.running, plan.waiting) == (set(), 0, 0)
    assert plan._pool.available == cache_tokens // BLOCK


def test_answers_are_spread_over_as_many_batches_as_there_are_stages():
    plan = scheduler(stages=3, max_batch=9)
    for number in range(9):
        plan.add(GenerationRequest(number, [1, 2 + number], 10))
    plan.complete(Step(plan.next_step().rows, chosen=[Choice(5)] * 9))
    assert [len(step.rows) for step in iter(plan.next_step, None)] == [3, 3, 3]


def test_a_long_prompt_fills_all_stages_and_shares_its_steps_with_an_answer():
    plan = scheduler()
    plan.add(GenerationRequest(0, [1], 10))
    plan.add(GenerationRequest(1, [1] * (3 * CHUNK), 10))
    assert [[len(row.tokens) for row in step.rows] for step in iter(plan.next_step, None)] == [[1, CHUNK], [CHUNK]]


def test_a_short_prompt_waits_for_one_chunk_of_a_long_one():
    outputs, steps = answer(scheduler(), Pool(lambda _: 5), [1] * (20 * CHUNK), [2, 3], most=1)
    assert [output.request for output in outputs] == [1, 0]
    assert steps[1].rows[0].tokens == [2, 3]


def test_when_the_cache_is_full_the_youngest_request_starts_over_later_with_its_tokens():
    plan = scheduler(stages=1, cache_tokens=16, keep_tokens=0, speculate=False)
    _, steps = answer(plan, Pool(lambda _: 5), [1] * 7, [2] * 7)
    fed = [[(row.position, row.tokens) for row in step.rows] for step in steps]
    assert fed[2:] == [[(8, [5])], [(0, [2] * 7 + [5, 5])], []]


def test_a_prefix_is_reused_to_the_token():
    plan, pool, first = scheduler(), Pool(lambda _: 5), list(range(10, 21))
    prompts = [first, first, [*first, 5, 5, 5, 7], [*first[:6], 7, 7], [7, *first]]
    assert [answer(plan, pool, prompt)[0][0].cached_tokens for prompt in prompts] == [0, 10, 13, 6, 0]


def test_equal_prompts_that_arrive_together_are_read_once():
    outputs, _ = answer(scheduler(), Pool(lambda _: 5), *[list(range(1, 101))] * 3, most=1)
    assert [output.cached_tokens for output in outputs] == [0, 99, 99]


def test_the_prefix_that_was_used_longest_ago_is_evicted():
    plan, pool = scheduler(keep_tokens=6 * BLOCK), Pool(lambda _: 5)
    prompts = [[token] * 9 for token in (1, 2, 1, 3, 1, 2)]
    assert [answer(plan, pool, prompt, most=1)[0][0].cached_tokens for prompt in prompts] == [0, 0, 8, 0, 8, 0]


def test_an_answer_that_copies_its_prompt_takes_few_steps():
    passage = list(range(1, 101))

    def trips(speculate):
        outputs, steps = answer(scheduler(speculate=speculate), Pool(lambda text: text[-100]), passage, most=100)
        assert [output.token for output in outputs] == passage
        return sum(any(row.logits for row in step.rows) for step in steps)

    assert (trips(False), trips(True)) == (100, 12)


def test_a_request_waits_for_its_grammar_while_others_go_on():
    plan = scheduler()
    plan.add(GenerationRequest(0, [1, 2], 5, Sampling(grammar="any")))
    plan.add(GenerationRequest(1, [1, 2], 5))
    assert [[row.sequence for row in step.rows] for step in iter(plan.next_step, None)] == [[2]]
    plan.complete(Step([], notice=1))
    assert [row.sequence for row in plan.next_step().rows] == [1]


def test_each_way_to_end_is_named():
    plan = scheduler()
    for number in range(4):
        plan.add(GenerationRequest(number, [1, 2 + number], 1 + number))
    chosen = [Choice(token) for token in (5, END, -1, 5)]
    outputs = plan.complete(Step(plan.next_step().rows, chosen=chosen, failed=[(3, Failure("overflow", ""))]))
    assert [output.finish for output in sorted(outputs)] == ["length", "stop", "error", None]
