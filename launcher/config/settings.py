"""Readers for the values that have rules of their own."""

import posixpath
import re
from typing import Any

from launcher.config.values import Invalid, argv, integer, list_of, passthrough, show, table_of, text, word, wrong

# What every rank is told, and what to write instead.
RESERVED = {
    "MASTER_ADDR": "set `address` in the first host's table",
    "MASTER_PORT": "set `master_port` in [job]",
    **dict.fromkeys(
        ("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "NODE_RANK", "MLX_RANK"),
        "remove it: ranks follow the order of the hosts",
    ),
    **dict.fromkeys(
        ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
        "remove it, and set `procs` to choose the ranks per host",
    ),
    **dict.fromkeys(("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_USE_AGENT_STORE"), "remove it"),
    **dict.fromkeys(("MLX_HOSTFILE", "MLX_IBV_DEVICES", "MLX_JACCL_COORDINATOR"), "remove it"),
    **dict.fromkeys(
        ("DDPCTL_POD", "DDPCTL_JOB_UID", "DDPCTL_STACK_FILE", "DDPCTL_SPAWN_SERVER", "DDPCTL_TAG"), "remove it"
    ),
}


def is_absolute(path: str) -> bool:
    """Whether a path is absolute on any system, since it is read on a host."""
    return bool(re.match(r"/|~|\\\\|[A-Za-z]:[\\/]", path))


def variable(value: Any) -> str:
    name = text(value)
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        # A bad name here is often a secret's value, so the message does not quote it.
        raise Invalid("must be a variable's name: letters, digits and underscores", "give the name, not the value")
    if name.upper() in RESERVED:
        raise Invalid(f"is refused, because ddpctl sets {name.upper()} for each rank", RESERVED[name.upper()])
    return name


def host_path(value: Any) -> str:
    """Reads a path on a host. No shell expands it, so the home's variable becomes `~`, and any other is refused."""
    path = re.sub(r"^(\$HOME|\$\{HOME\}|%USERPROFILE%|\$env:USERPROFILE)(?=[/\\]|$)", "~", text(value))
    if found := re.search(r"\$\{\w+\}|\$[A-Z_][A-Z0-9_]+|%[A-Z_]{3,}%", path):
        raise Invalid(f"holds {found[0]}, which no shell expands", "write the path out; it may start with ~")
    return path


def pattern(value: Any) -> str:
    """Reads a .gitignore pattern. One that is spelled as a path would match nothing, so it is respelled."""
    negation, path = re.findall(r"(!?)(.*)", text(value))[0]
    path = re.sub(r"^(\./)+", "/", re.sub(r"\\(?![ #!\[\]])", "/", path))
    if re.match(r"(~|\.\.|\$HOME|[A-Za-z]:)/", path):
        raise Invalid(f"has {show(value)}, which can match nothing in the project", "give its path from the project")
    return f"{negation}{path}"


def shell_code(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise wrong(value, "a line of shell code")
    unquoted = re.sub(r"""'[^']*'|"[^"]*"|(^|\s)#.*""", "", value)
    if found := re.search(r"[\u00a0\u2000-\u200b\u202f\u3000\u2018-\u201f]|(?<= )[\u2013\u2014]", unquoted):
        cause = f"holds U+{ord(found[0]):04X}, a typographic space, quote or dash that the shell takes for a letter"
        raise Invalid(cause, "retype the line")
    return value


def project_file(value: Any) -> str:
    """Reads a path in the project, with forward slashes, or an absolute path on the hosts."""
    typed = host_path(value)
    if is_absolute(typed):
        return typed
    path = posixpath.normpath(typed.replace("\\", "/"))
    if path.split("/")[0] in (".", ".."):
        remedy = "move it into the folder of the hosts file, or give its absolute path on the hosts"
        raise Invalid(f"is {show(typed)}, which is not a file in the project", remedy)
    return path


def shared_path(value: Any) -> str:
    typed = text(value)
    path = posixpath.normpath(typed.replace("\\", "/"))
    if is_absolute(typed) or path.split("/")[0] in (".", "..", ".ddpctl"):
        remedy = 'name a file or folder in it, such as "checkpoints/", which may be a link to another disk'
        raise Invalid(f"has {show(typed)}, which is not a path inside the workdir", remedy)
    if re.search(r"[*?]", path):
        raise Invalid(f"has the pattern {show(typed)}", "name a file, or the folder that the script saves into")
    return path


def script(value: Any) -> str:
    if found := re.fullmatch(r"(.+?\.py)\s+(\S.*)(?<!\.py)", text(value)):
        raise Invalid("holds arguments", f"write script = {show(found[1])} and args = {show(found[2].split())}")
    path = project_file(value)
    return f"./{path}" if path.startswith("-") else path


def command(value: Any) -> tuple[str, ...]:
    words = argv(value)
    if not words or not words[0].strip():
        raise Invalid("names no program", "give it one, or remove it")
    return words


def address(value: Any) -> str:
    import ipaddress

    try:
        parsed = ipaddress.ip_address(text(value).removeprefix("[").removesuffix("]"))
    except ValueError:
        cause = f"must be an IP address, not {show(value)}"
        raise Invalid(cause, "remove it to have ddpctl find one, or name an interface with `network`") from None
    if parsed.is_unspecified or parsed.is_multicast:
        raise Invalid(f"is {parsed}, which peers cannot dial", "give one of the host's own addresses, or remove it")
    return str(parsed)


def network(value: Any) -> str:
    typed = text(value)
    if not re.fullmatch(r"[0-9A-Fa-f:.]+/\S*|\d+(\.\d+){3}", typed):
        return typed
    import ipaddress

    try:
        return str(ipaddress.ip_network(typed, strict=False))
    except ValueError:
        raise wrong(value, 'an interface or a subnet such as "10.0.0.0/24"') from None


def devices(value: Any) -> tuple[int, ...]:
    numbers = list_of(integer(0, 1023))(value.split(",") if isinstance(value, str) else value)
    if len(set(numbers)) < len(numbers):
        raise Invalid("lists a GPU twice", "list each once")
    return numbers


def rdma_device(value: Any) -> str:
    """Reads the RDMA device toward one rank. Several are joined with commas."""
    if isinstance(value, list):
        return ",".join(map(text, value))
    return "" if value == "" else text(value)


def endpoint(value: Any) -> str:
    found = re.fullmatch(r"(?:\[[\w:.%]+\]|\w[\w.-]*):([0-9]{1,5})", text(value))
    if not found or not 0 < int(found[1]) < 65536:
        raise wrong(value, 'HOST:PORT, as in "10.0.0.9:2379"')
    return found[0]


def conf_value(value: Any) -> str:
    if "," in word(value):
        raise Invalid("holds a comma, at which torchrun would split it", "remove the comma")
    return word(value)


def quantity(value: Any) -> str:
    """Reads an amount into Kubernetes' own spelling. "16GB" and "16 GiB" are respelled."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:(m)|([kmgtKMGT])([iI])?[bB]?)?", word(value).strip())
    if not found:
        raise wrong(value, 'an amount such as "16Gi" or 8')
    number, milli, prefix, binary = found.groups("")
    return number + (milli or (f"{prefix.upper()}i" if binary else prefix.upper().replace("K", "k")))


def memory(value: Any) -> str:
    amount = quantity(value)
    if not re.search("[MGT]", amount):
        raise wrong(value, 'a size such as "512Mi" or "16Gi"')
    return amount


def labels(value: Any) -> dict[str, str]:
    if isinstance(value, dict) and any(isinstance(item, dict) for item in value.values()):
        raise Invalid("has a name with a dot in it", 'put the name between quotes: "kubernetes.io/arch" = "amd64"')
    return table_of(word)(value)


def resources(value: Any) -> dict[str, dict[str, str]]:
    if not isinstance(value, dict) or not value.keys() <= {"requests", "limits"}:
        raise wrong(value, 'requests and limits, as in { limits = { memory = "64Gi" } }')
    return table_of(table_of(quantity))(value)


def kubernetes_object(value: Any) -> dict[str, Any]:
    return table_of(passthrough)(value)


def volume(value: Any) -> dict[str, Any]:
    table = kubernetes_object(value)
    sources = table.keys() - {"name", "mountPath", "readOnly", "subPath"}
    if not str(table.get("mountPath")).startswith("/") or len(sources) != 1:
        remedy = 'write { mountPath = "/data", persistentVolumeClaim = { claimName = "data" } }'
        raise Invalid("needs an absolute mountPath and one source for each volume", remedy)
    return table
