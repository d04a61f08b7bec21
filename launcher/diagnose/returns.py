"""Which hosts a run is waiting for, judged from the hosts' views."""

from collections.abc import Mapping

from launcher.contract.history import SHUT_DOWN, View


def was_interrupted(view: View) -> bool:
    """Whether the host's supervisor went without learning the run's end, as at a reboot."""
    ended = view.history.ended
    return not view.alive and (ended is None or ended.verdict.detail == SHUT_DOWN)


def awaits_lost_hosts(views: Mapping[str, View]) -> bool:
    """Whether a run of a fixed size would restart if the hosts that it has lost came back."""
    policy = next(iter(views.values())).plan.policy
    has_restart_left = max(view.history.attempt for view in views.values()) < policy.max_restarts
    has_ended = any(not view.alive and not was_interrupted(view) for view in views.values())
    return policy.host_wait is not None and has_restart_left and not has_ended


def may_rejoin(name: str, views: Mapping[str, View]) -> bool:
    """Whether an elastic run would take back a host that answers. One that left because its ranks failed stays out."""
    hub = views.get(next(iter(views.values())).plan.hub_host)
    if not (hub and hub.alive and not hub.history.halting):
        return False
    own = views.get(name)
    ended = own.history.ended if own else None
    return own is None or was_interrupted(own) or bool(ended and ended.verdict.reason == "lost")
