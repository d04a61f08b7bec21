"""Finding llama.cpp on the hosts."""

import os
from collections.abc import Sequence

from launcher.config.model import Host, Serve
from launcher.config.runtime import with_llama_defaults
from launcher.contract.errors import raise_on_errors
from launcher.contract.llama import Build
from launcher.diagnose.llama import check_builds
from launcher.host.agent.calls import llama
from launcher.ops.context import Context
from launcher.plan.network import Site
from launcher.plan.variables import for_host
from launcher.remote.agent import Agent


def find_builds(context: Context, serve: Serve, sites: Sequence[Site]) -> dict[str, Build]:
    """Returns the build of each host with a rank. Raises `Refused` unless they can serve together."""
    workers = [site for site in sites if site.host.procs != 0]
    surveys = {site.name: site.survey for site in workers}

    def find(host: Host, agent: Agent) -> Build | None:
        survey = surveys[host.name]
        env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **for_host(host, survey, None)}
        return agent.call(llama.find_build, host.llama_cpp, env, survey.activation, survey.workdir)

    builds = context.fleet.each(find, [site.host for site in workers])
    has_key = bool(os.environ.get(serve.api_key_env, "").strip())
    findings = list(check_builds(with_llama_defaults(serve), workers, builds, has_key=has_key)) if workers else []
    context.warn(findings)
    raise_on_errors(findings)
    return {name: build for name, build in builds.items() if build}
