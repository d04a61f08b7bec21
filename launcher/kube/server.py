"""`[serve]` as a Kubernetes job. No controller need be attached, so each pod finds or downloads the model itself."""

import os
from dataclasses import replace

from launcher.config.model import Config, Serve
from launcher.contract.errors import ConfigError, Finding
from launcher.kube.manifests import own_program
from launcher.serve.options import ServerOptions, check_exposure


def with_server(config: Config, serve: Serve) -> Config:
    """The job with the server for its program, and its API key among its secrets. The pods get equal shares."""
    key = os.environ.get(serve.api_key_env, "").strip()
    check_exposure(serve.listen, serve.api_key_env, key)
    if not serve.model.startswith("/") and (
        serve.model.startswith(("~", ".")) or (config.project / serve.model).exists()
    ):
        remedy = "put it on a volume in [kubernetes] and give its absolute path there, or give its name on the hub"
        raise ConfigError(Finding(f"the model {serve.model} is a path on this machine, which pods cannot read", remedy))
    if serve.adapter and not serve.adapter.startswith("/"):
        problem = f"the adapter {serve.adapter} is a path on this machine, which pods cannot read"
        raise ConfigError(Finding(problem, "put it on a volume in [kubernetes] and give its absolute path there"))
    options = ServerOptions(
        model=serve.model,
        source="folder" if serve.model.startswith("/") else "hub",
        dtype=serve.dtype,
        quantize=serve.quantize,
        adapter=serve.adapter,
        speculation=serve.speculation,
        listen=serve.listen,
        port=serve.port,
        api_key_env=serve.api_key_env,
        max_context=serve.max_context,
        max_batch=serve.max_batch,
        max_queue=serve.max_queue,
        timeout=config.job.peer_timeout,
        name=serve.name,
        alias=serve.model if serve.name else None,
        cors=",".join(serve.cors),
    )
    secrets = tuple(dict.fromkeys([*config.job.secrets, serve.api_key_env])) if key else config.job.secrets
    program = own_program("launcher.serve", *options.arguments())
    return replace(config, job=replace(config.job, program=program, secrets=secrets))
