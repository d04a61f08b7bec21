"""Whether the hosts' builds of llama.cpp can serve a model together."""

import re
from collections.abc import Iterator, Mapping, Sequence

from launcher.config.model import Serve
from launcher.contract.errors import Finding
from launcher.contract.llama import SERVER, WORKERS, Build
from launcher.contract.wording import counted
from launcher.plan.network import Site
from launcher.plan.roles import stated_gpus

_NEEDED = ("--device", "--kv-unified", "--jinja")
_GET = (
    "unpack one of llama.cpp's releases, the same on every host, and set `llama_cpp` to the folder of its programs;"
    " or in a copy of its source in ~/llama.cpp, run:"
    " cmake -B build -DGGML_RPC=ON && cmake --build build --config Release"
)


def check_builds(
    serve: Serve, sites: Sequence[Site], builds: Mapping[str, Build | None], *, has_key: bool
) -> Iterator[Finding]:
    first = builds[sites[0].name]
    for site in sites:
        build = builds[site.name]
        if build is None:
            where = f"in {site.host.llama_cpp}" if site.host.llama_cpp else "on PATH, nor in any usual place"
            found = [Finding(f"a GGUF model needs llama.cpp, and {SERVER} is not {where}", _GET)]
        else:
            found = list(_devices(site, build))
            if sites[1:]:
                found += _with_others(build, sites[0].name, first)
            if site is sites[0]:
                found += _as_server(build, serve, has_key)
        yield from (finding._replace(hosts=(site.name,)) for finding in found)


def same_source(one: str, other: str) -> bool:
    """Compares versions by their commits, since a shallow clone has another build number and a shorter hash."""
    ours, theirs = (re.search(r"\b([0-9a-f]{7,40})\)", version) for version in (one, other))
    if ours and theirs:
        return ours[1].startswith(theirs[1]) or theirs[1].startswith(ours[1])
    return one == other


def _with_others(build: Build, first_host: str, first: Build | None) -> Iterator[Finding]:
    if "--rpc" not in build.options:
        yield Finding(f"{build.server} is built without RPC, so it cannot work with other hosts", _GET)
    elif build.worker is None:
        yield Finding(f"there is no {WORKERS[0]} beside {build.server}, so it cannot work with other hosts", _GET)
    elif first and first.worker and not same_source(build.version, first.version):
        yield Finding(f"llama.cpp is version {build.version} here, but {first.version} on {first_host}", _GET)


def _as_server(build: Build, serve: Serve, has_key: bool) -> Iterator[Finding]:
    wanted = [*_NEEDED, *["--cors-origins"] * bool(serve.cors), *["--spec-type"] * (serve.speculation != "off")]
    if lacking := [option for option in wanted if option not in build.options]:
        yield Finding(f"llama.cpp {build.version} is too old: it has no {', '.join(lacking)}", _GET)
    elif "--cors-origins" not in build.options and not has_key:
        message = f"llama.cpp {build.version} answers any web page that a browser with a way to its port has open"
        yield Finding(message, f"set {serve.api_key_env}, or install a build with --cors-origins", severity="warning")


def _devices(site: Site, build: Build) -> Iterator[Finding]:
    stated = stated_gpus(site.host)
    if stated and stated != len(build.devices):
        message = f"it was given {counted(stated, 'GPU')}, but {build.server} sees {len(build.devices)}"
        yield Finding(message, "install a build of llama.cpp for CUDA, or remove `devices`")
    elif stated is None and site.survey.gpus and not build.devices:
        message = f"{build.server} sees none of the host's GPUs, and will run on the CPU"
        yield Finding(message, "install a build of llama.cpp for CUDA, or set `devices = []`", severity="warning")
