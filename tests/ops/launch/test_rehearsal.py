import pytest

from launcher.contract.facts import Gpu, Memory
from launcher.host.agent.calls.memory import Held
from launcher.ops.launch.rehearsal import freed, steadied
from tests.support.sites import site


def survey(free, *on_gpus, **facts):
    gpus = tuple(Gpu(number, "A100", Memory(80, each)) for number, each in enumerate(on_gpus))
    return site("a", 1, facts={"memory": Memory(100, free), "gpus": gpus, **facts}).survey


@pytest.mark.parametrize(
    ("before", "held", "after"),
    [
        (survey(20, 10, 5), [Held(1, 30, [(0, 40)]), Held(2, 15, [(0, 7)])], survey(65, 57, 5)),
        (survey(20, 10), [Held(0, 0, [])], survey(20, 10)),
        (survey(90), [Held(1, 30, [])], survey(100)),
        (survey(20, 10), [Held(1, 30, [])], survey(50, 80)),
        (survey(20, metal_limit=70), [Held(1, 3, [])], survey(100, metal_limit=70)),
    ],
)
def test_a_new_model_may_use_what_the_live_run_holds_and_all_only_where_that_is_unknown(before, held, after):
    assert freed(before, held) == after


def test_the_launch_keeps_the_rehearsals_memory_unless_there_is_clearly_less():
    assert steadied(survey(63, 70, 40), survey(65, 60, 60)) == survey(65, 60, 40)
