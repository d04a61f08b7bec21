"""Checking torchrun's meeting place before anything is launched."""

from collections.abc import Sequence

from launcher.config.model import Host
from launcher.contract.errors import Finding, Refused
from launcher.ops.context import Context
from launcher.plan import roles
from launcher.plan.network import Site
from launcher.plan.torchrun import parse_endpoint
from launcher.remote.agent import Agent

DIRECT = "or remove [torchrun] to launch directly, which needs no etcd"


def check_rendezvous(context: Context, sites: Sequence[Site]) -> str | None:
    """Returns the path of the etcd that ddpctl is to start, if any."""
    config = context.config
    settings = config.torchrun
    if settings is None:
        return None
    windows = tuple(site.name for site in sites if site.survey.identity.family == "windows" and site.host.procs != 0)
    if windows and not roles.uses_etcd(config):
        message = f"torchrun's {settings.rendezvous} store needs libuv, which torch for Windows may lack"
        context.listener(Finding(message, "remove [torchrun] to launch directly", windows, "warning"))
    if settings.endpoint:
        context.fleet.each(lambda host, agent: _check_endpoint(context, host, agent), [site.host for site in sites])
    host = roles.rendezvous_host(config)
    if host is None or not roles.uses_etcd(config):
        return None
    etcd = context.fleet.agent(host).call("etcd.find")
    if etcd is None:
        remedy = f"install etcd 3.4 or 3.5 (apt install etcd-server), {DIRECT}"
        raise Refused(Finding("there is no etcd", remedy, (host.name,)))
    if not etcd["v2"]:
        message = f"{etcd['path']} has no v2 API, which both of torchrun's etcd backends use"
        raise Refused(Finding(message, f"install etcd 3.4 or 3.5, {DIRECT}", (host.name,)))
    return str(etcd["path"])


def _check_endpoint(context: Context, host: Host, agent: Agent) -> None:
    settings = context.config.torchrun
    assert settings and settings.endpoint
    address, port = parse_endpoint(settings.endpoint)
    plain_http = roles.uses_etcd(context.config) and settings.conf.get("protocol", "http") == "http"
    answer = agent.call("etcd.ask", address=address, port=port, http=plain_http)
    if "error" in answer:
        message = f"cannot reach the rendezvous at {settings.endpoint}: {answer['error']}"
        raise Refused(Finding(message, "start it, or remove `endpoint` and ddpctl starts one", (host.name,)))
    if answer.get("status", "200") != "200":
        message = f"the etcd at {settings.endpoint} has no v2 API, which both of torchrun's etcd backends use"
        raise Refused(Finding(message, f"start it with --enable-v2 (etcd 3.4 or 3.5), {DIRECT}", (host.name,)))
