"""Error texts that have a known meaning. docs/troubleshooting.md lists them."""

import re

from launcher.contract.victims import OTHER_SIZE

SMALL_SHM = "/dev/shm is too small: enlarge it (docker run --shm-size=16g), or use fewer DataLoader workers"
CHILD_KILLED = (
    "a process that this rank started was killed. Unless the script or a person did that, the kernel ran out of memory:"
    " see `dmesg` on that host, and use fewer workers"
)
NO_TERMINAL = "a rank has no terminal to ask on: pass the answer as an argument, in `env` or in `secrets`"
REMEDIES: tuple[tuple[tuple[str, ...], str], ...] = (
    (
        OTHER_SIZE,
        "the ranks called a collective with tensors of different sizes or types, or called different collectives:"
        " make the call the same on every rank",
    ),
    (
        (
            "which this process started, was killed",
            "is killed by signal: Killed",
            "terminated with signal SIGKILL",
            "died with <Signals.SIGKILL",
            "worker was killed by signal 9",
            "was terminated abruptly",
        ),
        CHILD_KILLED,
    ),
    (
        ("EOF when reading a line", "api_key not configured (no-tty)"),
        NO_TERMINAL,
    ),
    (
        ("BdbQuit",),
        "unless you quit it, this debugger found no terminal: call breakpoint(), and run `ddpctl attach`",
    ),
    (
        ("Missing option '--local_rank'", "Missing option '--local-rank'"),
        'ddpctl passes that option only to argparse: give it envvar="LOCAL_RANK"',
    ),
    (
        ("unrecognized arguments: --local-rank",),
        "torch.distributed.launch passes --local-rank since torch 2.0: add that spelling to the script's --local_rank,"
        " or start the script itself, to which ddpctl passes either",
    ),
    (
        ("conda: command not found", "conda: not found", "Run 'conda init'", "bin/activate: No such file"),
        "the script activates an environment that a rank does not find: remove that line, and name the environment's"
        " Python with `python` in the hosts file, or put the line in `activate`",
    ),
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
        ("was planned on a GPU, but",),
        "install a build of torch that fits the host's driver, or set `devices = []` to run on the CPU",
    ),
    (
        ("Torch not compiled with CUDA enabled", "has no attribute '_cuda_"),
        "the script uses CUDA, and this host's torch is built without it: use hosts with NVIDIA GPUs and a CUDA build"
        " of torch, or have the script use the CPU",
    ),
    (
        ("Found no NVIDIA driver", "No CUDA GPUs are available", "only supported with GPUs, no GPUs found"),
        "the script needs an NVIDIA GPU, and this rank has none: `ddpctl doctor` shows each host's GPUs,"
        " and `devices` chooses among them",
    ),
    (
        ("invalid device ordinal", "Duplicate GPU detected"),
        "the rank chose a GPU that it lacks or shares: choose it by LOCAL_RANK, and set `procs` to at most the"
        " number of GPUs",
    ),
    (
        ("kIOGPUCommandBufferCallbackErrorOutOfMemory", "[METAL] ... Insufficient Memory", "MPS backend out of memory"),
        "the Mac's GPU has reached its limit of memory: give that host less, or raise `sysctl iogpu.wired_limit_mb`",
    ),
    (
        ("[Errno 65] No route to host", "Couldn't connect (error: 65)"),
        "macOS may keep detached programs off the local network: `ddpctl doctor` prints the command that allows them",
    ),
    (
        ("WinError 448", "untrusted mount point", "uv trampoline failed to spawn"),
        "Windows' sshd does not follow a junction that a user made: make the venv from a Python's real folder",
    ),
    (
        ("CUDA out of memory", "HIP out of memory"),
        "the GPU's memory is full: use a smaller batch, or see with `ddpctl doctor` who else holds that GPU",
    ),
    (
        (
            "killed by signal: Bus error",
            "Error while creating shared memory segment",
            "unable to allocate shared memory",
        ),
        SMALL_SHM,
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
        ("RPC server version mismatch",),
        "the hosts have different builds of llama.cpp: install the same on all",
    ),
    (
        ("unknown model architecture", "unknown pre-tokenizer type"),
        "this build of llama.cpp does not know the model: install a newer one on every host",
    ),
    (
        ("data is not within the file bounds",),
        "the GGUF file is cut short: download or copy it again",
    ),
    (
        ("No package metadata was found for",),
        "that package must be installed: list it in [job] requirements, as `-e .` if it is the project",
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
SAME_ORDER = "make every rank call the same collectives in the same order: uneven data often ends one loop early"
VICTIM = "another rank went first, or kept this one waiting: look for it in `ddpctl logs`"
KILLED = "ddpctl did not send that signal. Most often the kernel ran out of memory: see `dmesg` on that host"
NO_COMMAND = (
    "a rank's PATH is not your terminal's: install that program beside the Python that `ddpctl plan` shows,"
    " or put it on PATH with `activate`"
)

_MISSING_FILE = re.compile(
    r"""(?:No such file or directory: |can't open file |No such file: )['"]([^'"\n]+)['"]"""
    r"""|FileNotFoundError: (?:No such file or directory: )?(\S+?)(?: not found\.)?$""",
    re.MULTILINE,
)
# As torch.save and pandas word it.
_MISSING_FOLDER = re.compile(r"(?:Parent directory (?=.* does not exist)|non-existent directory: ')([^\s']+)")
_MISSING_MODULE = re.compile(r"No module named '?([\w.]+)")


def telling_lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip() and not any(s in line for s in HARMLESS)]


def remedy_for(text: str) -> str | None:
    telling = "\n".join(telling_lines(text))
    for signs, remedy in REMEDIES:
        if any(all(part in telling for part in sign.split(" ... ")) for sign in signs):
            return remedy
    return None


def missing_variable(text: str, innermost_frame: str) -> str | None:
    """Returns the remedy for a KeyError that `os.environ` raised."""
    found = re.match(r"KeyError: '(\w+)'", text)
    if not found or not re.search(r'(<frozen os>|[/\\]os\.py)", line \d+, in __getitem__', innermost_frame):
        return None
    return f"a rank does not get your terminal's variables: pass --env {found[1]}=VALUE, or list it in `secrets`"


def missing_module(text: str) -> str | None:
    found = _MISSING_MODULE.search(text)
    return found[1] if found else None


def missing_paths(text: str, workdir: str) -> list[str]:
    """Returns the paths, relative to the workdir, that an error reports as missing. A package's ends with a slash."""
    paths = [
        (first or second).removeprefix(f"{workdir}/").removeprefix("./").rstrip("/")
        for first, second in _MISSING_FILE.findall(text)
    ]
    paths += [path.removeprefix(f"{workdir}/").removeprefix("./") for path in _MISSING_FOLDER.findall(text)]
    if module := missing_module(text):
        paths += [module.replace(".", "/") + ending for ending in (".py", "/")]
    return paths


def how_to_install(module: str) -> str:
    return f"install {module.partition('.')[0]} for the Python that `ddpctl plan` shows, or set [job] requirements"
