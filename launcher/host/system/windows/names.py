"""Windows' rules for file names and exit codes. These need no Windows to run."""

from __future__ import annotations

FORBIDDEN = frozenset('<>:"\\|?*' + "".join(map(chr, range(32))))
DEVICES = frozenset(
    ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$", *(port + n for port in ("COM", "LPT") for n in "123456789¹²³")]
)
MAX_NAME_UNITS = 255

CRASHES = {
    0xC0000005: "ACCESS_VIOLATION",
    0xC0000006: "IN_PAGE_ERROR",
    0xC0000017: "NO_MEMORY",
    0xC000001D: "ILLEGAL_INSTRUCTION",
    0xC000007B: "INVALID_IMAGE_FORMAT",
    0xC0000094: "INTEGER_DIVIDE_BY_ZERO",
    0xC00000FD: "STACK_OVERFLOW",
    0xC0000135: "DLL_NOT_FOUND",
    0xC0000139: "ENTRYPOINT_NOT_FOUND",
    0xC000013A: "CONTROL_C_EXIT",
    0xC0000142: "DLL_INIT_FAILED",
    0xC0000374: "HEAP_CORRUPTION",
    0xC0000409: "STACK_BUFFER_OVERRUN",  # also what abort() gives
}


def name_problem(path: str) -> str | None:
    for name in path.split("/"):
        if bad := FORBIDDEN.intersection(name):
            return f"Windows does not allow {min(bad)!r} in a file name"
        if name.endswith((".", " ")):
            return "Windows drops the dot or space at the end of a file name"
        if (stem := name.partition(".")[0].rstrip(" ").upper()) in DEVICES:
            return f"Windows keeps the name {stem} for a device"
        if len(name.encode("utf-16-le", "surrogatepass")) > 2 * MAX_NAME_UNITS:
            return f"a file name cannot be longer than {MAX_NAME_UNITS} characters"
    return None


def crash_name(returncode: int) -> str | None:
    if returncode in CRASHES:
        return f"STATUS_{CRASHES[returncode]}"
    # Higher codes are a program's own, such as exit(-1).
    return f"status 0x{returncode:08X}" if 0xC0000000 <= returncode < 0xD0000000 else None
