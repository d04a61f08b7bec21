"""The bundled example's settings."""

import importlib.util
from dataclasses import replace
from pathlib import Path

import launcher
from launcher.config.load import load
from launcher.config.model import Config, Overrides
from launcher.project.cache import home

FOLDER = Path(launcher.__file__).parent / "demo"


def demo_config(hosts: tuple[str, ...], python: str | None) -> Config:
    config = load(FOLDER / "hosts.toml", Overrides(hosts=hosts, python=python))
    if hosts or python or importlib.util.find_spec("torch"):
        return config
    # Installed without the torch extra: build a venv, as any job with requirements does.
    # It goes into a workdir, because the installed package is no place to write.
    elsewhere = tuple(replace(host, workdir=str(home() / "demo")) for host in config.hosts)
    return replace(config, hosts=elsewhere, job=replace(config.job, requirements="requirements.txt"))
