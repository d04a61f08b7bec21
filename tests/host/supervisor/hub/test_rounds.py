"""How the hub holds attempts and verdicts back for shared files."""

from launcher.contract.sharing import ShareReport
from launcher.contract.status import Endpoint
from tests.host.supervisor.hub.test_decider import Hub


def joined(**policy):
    hub = Hub(shared=("ckpt",), **policy)
    for number, host in enumerate("abc"):
        hub.say(host, share=ShareReport(Endpoint(host, 1), 2**number))
    return hub


def finish_round(hub, hosts, **fields):
    name = hub.decider.order("a").share.round
    assert name
    for host in hosts:
        hub.say(host, share=hub.reports[host].share._replace(done=name, **fields))
    return hub


def test_no_attempt_starts_until_every_host_has_the_files():
    hub = finish_round(joined(), "ab").wait(30)
    assert hub.decider.order("a").action == "wait"

    assert finish_round(hub, "c").decider.order("a").action == "run"


def test_a_new_supervisor_makes_a_new_round():
    hub = finish_round(joined(host_wait=100), "ab")

    hub.replace("c").say("c", share=ShareReport(Endpoint("c", 1), 64))

    assert finish_round(hub, "c").decider.order("a").action == "wait"


def test_a_round_that_a_cut_broke_off_begins_anew_on_every_host():
    hub = finish_round(joined(host_wait=1000), "ab")
    first = hub.order.share.round
    hub.cut.add("c")
    assert not hub.wait(200).order.share.round

    hub.cut.clear()

    assert hub.wait(1).order.share.round not in ("", first)


def test_a_host_that_cannot_get_the_files_fails_the_run():
    verdict = finish_round(joined(), "b", error="the disk is full").decider.verdict

    assert verdict[:4] == ("failed", "files", "b", "the disk is full")


def test_a_success_waits_for_the_last_copy_and_stands_if_a_host_is_lost_meanwhile():
    hub = finish_round(joined(), "abc").say("abc", attempt=0, phase="done")
    assert (hub.decider.verdict, hub.decider.order("a").share.succeeded) == (None, True)

    assert hub.kill("c").wait(2).decider.verdict.state == "succeeded"
