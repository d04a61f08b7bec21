"""Error texts that have a known meaning. docs/troubleshooting.md lists them."""

import re

_REMEDIES: tuple[tuple[tuple[str, ...], str], ...] = (
    (
        ("terminate called without an active exception",),
        "if the script had finished, a Gloo thread was still busy: end with dist.barrier() and a short sleep",
    ),
    (
        ("Unable to find address for:",),
        "that host has no such interface: remove GLOO_SOCKET_IFNAME from the script and the hosts file",
    ),
    (
        ("ss1.ss_family == ss2.ss_family", "address family mismatch"),
        "ranks mix IPv4 with IPv6, or operating systems: set `network` to one that all share, and use one OS family",
    ),
    (
        ("connect [127.0.1.1]", "Unable to resolve hostname to a (local) address", "connectFullMesh failed"),
        "a rank advertised an address that its peers cannot reach: let ddpctl set GLOO_SOCKET_IFNAME,"
        " and run `ddpctl doctor`",
    ),
    (
        ("server socket has failed to listen", "EADDRINUSE", "Address already in use"),
        "the port is taken: if it is not the one in `ddpctl plan`, the script sets its own, so let it read MASTER_PORT",
    ),
    (
        ("network addresses of (",),
        "a name does not resolve (it is seldom about IPv6): let the script use MASTER_ADDR as ddpctl sets it",
    ),
    (
        ("client socket has timed out", "client socket has failed to connect"),
        "rank 0 is down, or its port is filtered: see `ddpctl logs --rank 0`, and run `ddpctl doctor`",
    ),
    (
        ("Mismatched NCCL version", "DDP expects same model across all ranks"),
        "the hosts differ in their code, data or packages: `ddpctl doctor` compares their versions",
    ),
    (
        ("CUDA out of memory",),
        "the GPU's memory is full: use a smaller batch, or see with `ddpctl doctor` who else holds that GPU",
    ),
    (
        (
            "killed by signal: Bus error",
            "Error while creating shared memory segment",
            "unable to allocate shared memory",
        ),
        "/dev/shm is too small: enlarge it (docker run --shm-size=16g), or use fewer DataLoader workers",
    ),
    (
        ("could not unlink the shared memory file",),
        "logind's RemoveIPC deleted shared memory at logout: run `loginctl enable-linger` on that host",
    ),
    (
        ("ibv_reg_mr ... Cannot allocate memory",),
        "the limit on locked memory is too low: set `* - memlock unlimited` in /etc/security/limits.conf",
    ),
    (
        ("received 0 items of ancdata", "Too many open files"),
        "the hard limit on open files is too low: raise `nofile` in /etc/security/limits.conf",
    ),
    (
        ("Stale file handle",),
        "hosts share a compiler cache over NFS: set TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR to a local disk",
    ),
    (
        ("without libuv support",),
        "this torch build lacks libuv: remove [torchrun] to start ranks directly, with USE_LIBUV=0",
    ),
    (
        ("unsupported gloo device",),
        "this torch build's Gloo has no usable device: install another build of torch",
    ),
    (
        ("doesn't have NCCL built in",),
        "this torch build lacks NCCL: use the gloo backend, or install a CUDA build on Linux",
    ),
    (
        ("file_baton.py",),
        "a stale lock of an extension's build: delete the file `lock` under ~/.cache/torch_extensions",
    ),
)
HARMLESS = (
    "system error: 10049",
    "Address family not supported by protocol",
    "hostname of the client socket cannot be retrieved",
    "Failed to open libibverbs",
)
VICTIM = "another rank went first, or kept this one waiting: look for it in `ddpctl logs`"
KILLED = "ddpctl did not send that signal. Most often the kernel ran out of memory: see `dmesg` on that host"

_MISSING_FILE = re.compile(
    r"""(?:No such file or directory: |can't open file |No such file: )['"]([^'"\n]+)['"]"""
    r"""|FileNotFoundError: (?:No such file or directory: )?(\S+?)(?: not found\.)?$""",
    re.MULTILINE,
)
_MISSING_MODULE = re.compile(r"No module named '?([\w.]+)")


def known_texts() -> list[str]:
    return [text for texts, _ in _REMEDIES for text in texts]


def telling_lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip() and not any(s in line for s in HARMLESS)]


def remedy_for(text: str) -> str | None:
    telling = "\n".join(telling_lines(text))
    for signs, remedy in _REMEDIES:
        if any(all(part in telling for part in sign.split(" ... ")) for sign in signs):
            return remedy
    return None


def missing_module(text: str) -> str | None:
    found = _MISSING_MODULE.search(text)
    return found[1] if found else None


def missing_paths(text: str, workdir: str) -> list[str]:
    """What an error says is not there, as paths from the workdir. Only a package's ends with a slash."""
    paths = [
        (first or second).removeprefix(f"{workdir}/").removeprefix("./").rstrip("/")
        for first, second in _MISSING_FILE.findall(text)
    ]
    if module := missing_module(text):
        paths += [module.replace(".", "/") + ending for ending in (".py", "/")]
    return paths
