"""Checking torchrun's meeting place before anything is launched."""

from collections.abc import Iterator, Sequence

from launcher.config.model import Config, Host
from launcher.contract.errors import Finding, Refused
from launcher.host.agent.calls import etcd, net
from launcher.ops.context import Context
from launcher.plan import roles
from launcher.plan.network import Site
from launcher.plan.torchrun import parse_endpoint
from launcher.remote.agent import Agent

DIRECT = "or remove [torchrun] to launch directly, which needs no etcd"


def check_rendezvous(context: Context, sites: Sequence[Site]) -> None:
    """Warn of a store that Windows may lack, and raise if a host cannot use the user's own `endpoint`."""
    config = context.config
    settings = config.torchrun
    if settings is None:
        return
    windows = tuple(site.name for site in sites if site.survey.identity.family == "windows" and site.host.procs != 0)
    if windows and not roles.uses_etcd(config):
        message = f"torchrun's {settings.rendezvous} store needs libuv, which torch for Windows may lack"
        context.listener(Finding(message, "remove [torchrun] to launch directly", windows, "warning"))
    if settings.endpoint:
        context.fleet.each(lambda host, agent: _check_endpoint(context, host, agent), [site.host for site in sites])


def find_etcd(context: Context) -> etcd.Etcd | None:
    """Look for the etcd program, if ddpctl is to start one."""
    host = _etcd_host(context.config)
    return context.fleet.agent(host).call(etcd.find) if host else None


def check_etcd(config: Config, found: etcd.Etcd | None) -> Iterator[Finding]:
    host = _etcd_host(config)
    if host and found is None:
        yield Finding("there is no etcd", f"install etcd 3.4 or 3.5 (apt install etcd-server), {DIRECT}", (host.name,))
    elif host and found and not found.has_v2:
        message = f"{found.path} has no v2 API, which both of torchrun's etcd backends use"
        yield Finding(message, f"install etcd 3.4 or 3.5, {DIRECT}", (host.name,))


def _etcd_host(config: Config) -> Host | None:
    return roles.rendezvous_host(config) if roles.uses_etcd(config) else None


def _check_endpoint(context: Context, host: Host, agent: Agent) -> None:
    settings = context.config.torchrun
    assert settings and settings.endpoint
    address, port = parse_endpoint(settings.endpoint)
    plain_http = roles.uses_etcd(context.config) and settings.conf.get("protocol", "http") == "http"
    answer = agent.call(etcd.ask, address, port) if plain_http else None
    if error := answer.error if answer else agent.call(net.probe_port, address, port):
        message = f"cannot reach the rendezvous at {settings.endpoint}: {error}"
        raise Refused(Finding(message, "start it, or remove `endpoint` and ddpctl starts one", (host.name,)))
    if answer and not answer.has_v2:
        message = f"the etcd at {settings.endpoint} has no v2 API, which both of torchrun's etcd backends use"
        raise Refused(Finding(message, f"start it with --enable-v2 (etcd 3.4 or 3.5), {DIRECT}", (host.name,)))
