"""The hostfiles of other launchers: DeepSpeed, Open MPI, MPICH, plain lists and mlx.launch."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config import ranges, settings
from launcher.config.model import LOCAL, Host
from launcher.config.names import destination, host_names, identity
from launcher.config.text import finding_at, read_text
from launcher.config.values import Invalid, Reader, T, integer, show, word
from launcher.contract.errors import ConfigError, Finding

_MAX_SLOTS = 1024
_FORMS = "write one host on each line, as `gpu1`, `gpu1 slots=4` or `gpu1:4`"
_OPTIONS = {
    **dict.fromkeys(("slots", "count", "cpu"), "slots"),
    **dict.fromkeys(("max_slots", "slots_max"), "max_slots"),
    **dict.fromkeys(("user", "username", "user_name"), "user"),
    **{name: name for name in ("port", "ifhn", "binding")},
}


def read_hostfile(path: Path) -> tuple[Host, ...]:
    """Reads the hosts in rank order. A host that is listed again gets more ranks, as it does under mpirun."""
    text = read_text(path)
    problems: list[Finding] = []
    hosts: dict[tuple[str, str, str], Host] = {}
    read = _mlx if re.match(r'(\s*(#|//).*\n)*\s*(\{|\[\s*[{\]"])', text) else _lines
    for host in read(path, text, problems):
        if earlier := hosts.get(identity(host.ssh)):
            host = replace(earlier, procs=(earlier.procs or 1) + (host.procs or 1))
        hosts[identity(host.ssh)] = host
        if len(hosts) > ranges.MAX_HOSTS:
            problems.append(finding_at(path, None, f"lists more hosts than the limit of {ranges.MAX_HOSTS}", "cut it"))
            break
    if not hosts and not problems:
        problems.append(finding_at(path, None, "lists no hosts", _FORMS))
    if problems:
        raise ConfigError(*problems)
    names = host_names([host.ssh for host in hosts.values()])
    return tuple(replace(host, name=name) for name, host in zip(names, hosts.values(), strict=True))


def _destination(typed: Any) -> str:
    """Turns localhost into `local`, because the other launchers start ranks there without ssh."""
    ssh = destination(typed)
    return LOCAL if ssh.lower() in ("localhost", "127.0.0.1", "::1") else ssh


def _lines(path: Path, text: str, problems: list[Finding]) -> Iterator[Host]:
    for number, line in enumerate(text.split("\n"), 1):
        words = re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()
        try:
            yield from _line(words) if words else ()
        except Invalid as error:
            problems.append(finding_at(path, number, error.cause, error.remedy or _FORMS))


def _line(words: list[str]) -> Iterator[Host]:
    options = {}
    for option in words[1:]:
        name, equals, value = option.partition("=")
        meaning = _OPTIONS.get(name.lower().replace("-", "_"))
        if not equals or not meaning or meaning in options:
            raise Invalid(f"{show(option)} is not understood")
        options[meaning] = value
    target = words[0]
    if found := re.fullmatch(r"([^:]+):([0-9]{1,9})", target):
        if found[2] == "22":
            raise Invalid(f"{show(target)} may mean port 22 or 22 ranks", f"write {found[1]} or {found[1]} slots=22")
        # Too many to be ranks, or beside a count of its own, the number is a port.
        if int(found[2]) <= _MAX_SLOTS and "slots" not in options:
            target, options["slots"] = found[1], found[2]
    if "=" in target:
        raise Invalid(f"the line starts with {show(target)}, not with a host")
    user, port = (f"{options['user']}@" if "user" in options else ""), options.get("port")
    slots = options.get("slots", options.get("max_slots"))
    procs = None if slots is None else _read("slots", integer(0, _MAX_SLOTS), slots)
    address = _read("ifhn", settings.address, options["ifhn"]) if "ifhn" in options else None
    for pattern in ranges.split(target):
        for name in ranges.expand(pattern):
            ssh = _destination(f"{user}{name}:{port}" if port else f"{user}{name}")
            yield Host(ssh, ssh, procs=procs, address=address)


def _mlx(path: Path, text: str, problems: list[Finding]) -> Iterator[Host]:
    try:
        data = json.loads(re.sub(r"(?m)^[ \t]*(#|//).*", "", text))
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        cause = "typographic quotes are not JSON" if re.search("[\u2018-\u201f]", line) else f"not JSON: {error.msg}"
        if re.search(r",\s*[\]}]$", error.doc[: error.pos + 1]):
            cause = "JSON allows no comma before a closing bracket"
        raise ConfigError(finding_at(path, error.lineno, cause, "correct the line")) from None
    except (RecursionError, ValueError):
        raise ConfigError(finding_at(path, None, "a value is too long or nested too deeply", "shorten it")) from None
    table = _folded(data) if isinstance(data, dict) else {"hosts": data}
    backend = str(table.get("backend") or "").strip().lower()
    try:
        env = dict(_variable(item) for item in _list(table, "envs"))
        env |= {"MLX_JACCL_RING": "1"} if backend == "jaccl-ring" else {}
        items = _list(table, "hosts")
    except Invalid as error:
        raise ConfigError(finding_at(path, None, error.cause, error.remedy or "correct it")) from None
    for number, item in enumerate(items, 1):
        try:
            host = _mlx_host(_folded(item) if isinstance(item, dict) else {"ssh": item}, env)
            yield replace(host, rdma=()) if backend == "ring" else host
        except Invalid as error:
            remedy = error.remedy or 'write it as {"ssh": "mini1", "ips": ["192.168.5.1"]}'
            problems.append(finding_at(path, None, f"host {number}: {error.cause}", remedy))


def _mlx_host(item: dict[str, Any], env: dict[str, str]) -> Host:
    if unknown := item.keys() - {"ssh", "ips", "rdma"}:
        raise Invalid(f"{show(min(unknown))} is not understood")
    ssh = _read("ssh", _destination, item.get("ssh"))
    addresses = [_read("ips", settings.address, ip) for ip in _list(item, "ips")]
    rdma = tuple(_read("rdma", settings.rdma_device, device or "") for device in _list(item, "rdma"))
    return Host(ssh, ssh, address=next(iter(addresses), None), env=env, rdma=rdma if any(rdma) else ())


def _variable(item: Any) -> tuple[str, str]:
    name, _, value = _read("envs", word, item).partition("=")
    return _read("an entry of envs", settings.variable, name), value


def _folded(table: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in table.items()}


def _list(table: dict[str, Any], name: str) -> list[Any]:
    value = table.get(name) or []
    return value if isinstance(value, list) else [value]


def _read(what: str, reader: Reader[T], value: Any) -> T:
    try:
        return reader(value)
    except Invalid as error:
        raise Invalid(f"{what} {error.cause}", error.remedy) from None
