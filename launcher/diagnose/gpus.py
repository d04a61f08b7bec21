"""Finding, before a launch, the ranks that would run on the CPU although their host has GPUs."""

from collections.abc import Iterator, Sequence

from launcher.contract import wording
from launcher.contract.errors import Finding
from launcher.diagnose.checks import Needs
from launcher.plan import roles
from launcher.plan.network import Site

OR_THE_CPU = "to run on the CPU, set `devices = []`"


def check_gpus(sites: Sequence[Site], needs: Needs) -> Iterator[Finding]:
    for site in sites:
        if site.host.procs != 0 and roles.stated_gpus(site.host) != 0:
            found = [*_driver(site), *_build(site, needs[site.name])]
            yield from (finding._replace(hosts=(site.name,)) for finding in found)


def has_unusable_gpus(site: Site) -> bool:
    """Whether the host's torch is known to be built without CUDA, although its ranks see NVIDIA GPUs."""
    python = site.survey.python
    return python is not None and python.lacks_cuda and bool(roles.gpus_of(site.host, site.survey.gpus))


def _driver(site: Site) -> Iterator[Finding]:
    if site.survey.gpu_error:
        message = f"nvidia-smi fails, so GPUs may be missing from the plan: {site.survey.gpu_error}"
        yield Finding(message, f"mend the driver, which after an update takes a reboot; {OR_THE_CPU}", (), "warning")


def _build(site: Site, needs: tuple[str, ...] | None) -> Iterator[Finding]:
    python, uses_torch = site.survey.python, needs is None or "torch" in needs
    if python is None or not uses_torch or site.host.engine == "mlx" or not has_unusable_gpus(site):
        return
    gpus = wording.counted(len(roles.gpus_of(site.host, site.survey.gpus)), "GPU")
    message = f"it has {gpus}, but the torch of {python.path} is built without CUDA"
    hint = " (PyPI's torch for Windows has none)" if site.survey.identity.family == "windows" else ""
    remedy = f"install a CUDA build from pytorch.org{hint}; {OR_THE_CPU}"
    certain = needs is not None and roles.needs_gpu(site.host, site.survey.gpus)
    yield Finding(message, remedy, severity="error" if certain else "warning")
