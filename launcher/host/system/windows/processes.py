"""Looking at Windows processes, and holding them in job objects."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator
from ctypes import byref, c_int32, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar, sizeof

from launcher.contract.facts import Process, Usage
from launcher.host.system.base import TAG
from launcher.host.system.windows.api import Handle, kernel32, last_error, library, ntdll

TERMINATE, VM_READ, SET_QUOTA, QUERY, SUSPEND_RESUME = 0x1, 0x10, 0x100, 0x400, 0x800
LOOK = 0x1000 | 0x100000  # PROCESS_QUERY_LIMITED_INFORMATION and SYNCHRONIZE
WAIT_TIMEOUT = 0x102
TOKEN_QUERY, TOKEN_USER = 0x8, 1
SNAP_PROCESSES = 0x2
JOB_PROCESS_LIST, JOB_EXTENDED_LIMITS, KILL_ON_JOB_CLOSE = 3, 9, 0x2000
MAX_JOB_PROCESSES = 4096
KILLED = 137  # as a shell reports SIGKILL
# Offsets in a 64-bit process: of the parameters in its PEB, and of three fields in the parameters.
PARAMETERS, COMMAND_LINE, ENVIRONMENT, ENVIRONMENT_SIZE = 0x20, 0x70, 0x80, 0x3F0
MAX_ENVIRONMENT = 1 << 22

advapi32 = library("advapi32")


class _ProcessEntry(ctypes.Structure):
    _fields_ = (
        *(("size", c_uint32), ("usage", c_uint32), ("pid", c_uint32), ("heap", c_size_t), ("module", c_uint32)),
        *(("threads", c_uint32), ("parent", c_uint32), ("priority", c_int32), ("flags", c_uint32)),
        ("program", c_wchar * 260),
    )


class _MemoryCounters(ctypes.Structure):
    _fields_ = (("head", c_uint32 * 2), ("peak", c_size_t), ("working_set", c_size_t), ("rest", c_size_t * 6))


class _JobLimits(ctypes.Structure):
    _fields_ = (
        *(("times", c_uint64 * 2), ("flags", c_uint32), ("working_set", c_size_t * 2), ("processes", c_uint32)),
        *(("affinity", c_size_t), ("classes", c_uint32 * 2), ("io", c_uint64 * 6), ("memory", c_size_t * 4)),
    )


class _JobProcesses(ctypes.Structure):
    _fields_ = (("assigned", c_uint32), ("listed", c_uint32), ("pids", c_size_t * MAX_JOB_PROCESSES))


class Job:
    """A process and all that it ever starts. Windows ends them when we end, however we end."""

    def __init__(self, flags: int = KILL_ON_JOB_CLOSE) -> None:
        self._handle: Handle = kernel32.CreateJobObjectW(None, None)
        limits = _JobLimits(flags=flags)
        if not kernel32.SetInformationJobObject(self._handle, JOB_EXTENDED_LIMITS, byref(limits), sizeof(limits)):
            raise last_error()

    def add(self, pid: int) -> None:
        with _open(pid, SET_QUOTA | TERMINATE) as handle:
            if not kernel32.AssignProcessToJobObject(self._handle, handle):
                raise last_error()

    def pids(self) -> list[int]:
        found = _JobProcesses()
        kernel32.QueryInformationJobObject(self._handle, JOB_PROCESS_LIST, byref(found), sizeof(found), None)
        return list(found.pids[: found.listed])

    def close(self) -> None:
        kernel32.CloseHandle(self._handle)
        self._handle = Handle(-1)  # not null, which would mean the job that we are in


def resume(pid: int) -> None:
    with _open(pid, SUSPEND_RESUME) as handle:
        if ntdll.NtResumeProcess(handle):
            raise OSError(f"cannot resume process {pid}")


def identify(pid: int) -> Process | None:
    with _open(pid) as handle:
        return _identify(pid, handle)


def parents() -> dict[Process, int]:
    """Maps each visible process to its parent, or to 0 if that has ended, even if its pid is in use again."""
    listed = {process: parent for pid, parent in _snapshot() if (process := identify(pid))}
    starts = {process.pid: int(process.started) for process in listed}
    return {
        process: parent if parent in starts and starts[parent] <= starts[process.pid] else 0
        for process, parent in listed.items()
    }


def usage(pid: int) -> Usage | None:
    with _open(pid) as handle:
        if not _identify(pid, handle):
            return None
        counters = _MemoryCounters()
        kernel32.K32GetProcessMemoryInfo(handle, byref(counters), sizeof(counters))
        return Usage(sum(_times(handle)[2:]) / 1e7, counters.working_set)


def kill(process: Process) -> None:
    with _open(process.pid) as pin:  # while it is open, the pid cannot come to mean another
        if _identify(process.pid, pin) == process:
            with _open(process.pid, TERMINATE) as handle:
                if not handle:
                    raise last_error()
                kernel32.TerminateProcess(handle, KILLED)  # fails only if it is already ending


def user_of(pid: int) -> str | None:
    sid = _owner(pid)
    name, domain = ctypes.create_unicode_buffer(257), ctypes.create_unicode_buffer(257)
    sizes, use = (c_uint32(len(name)), c_uint32(len(domain))), c_uint32()
    found = sid and advapi32.LookupAccountSidW(None, sid, name, byref(sizes[0]), domain, byref(sizes[1]), byref(use))
    return name.value if found else None


def command_of(pid: int) -> str | None:
    """Returns the command line of our own processes, and only the program of another user's."""
    with _open_own(pid) as handle:
        parameters = _parameters(handle)
        size = _number(handle, parameters + COMMAND_LINE) & 0xFFFF
        if line := _read(handle, _number(handle, parameters + COMMAND_LINE + 8), size):
            return line.decode("utf-16-le", "replace")
    with _open(pid) as handle:
        path = ctypes.create_unicode_buffer(32768)
        return path.value if kernel32.QueryFullProcessImageNameW(handle, 0, path, byref(c_uint32(len(path)))) else None


def tag_of(pid: int) -> str:
    with _open_own(pid) as handle:
        parameters = _parameters(handle)
        size = min(_number(handle, parameters + ENVIRONMENT_SIZE), MAX_ENVIRONMENT)
        block = _read(handle, _number(handle, parameters + ENVIRONMENT), size).decode("utf-16-le", "replace")
    return ("\0" + block.partition("\0\0")[0]).partition(f"\0{TAG}=")[2].partition("\0")[0]


def _open(pid: int, access: int = LOOK) -> Handle:
    handle: Handle = kernel32.OpenProcess(access, False, pid)
    return handle


def _open_own(pid: int) -> Handle:
    """Opens a process only if it is this user's. Reading another's memory would alarm a virus scanner."""
    return _open(pid, QUERY | VM_READ) if _owner(pid) == _owner(os.getpid()) else Handle()


def _identify(pid: int, handle: Handle) -> Process | None:
    # The start is a date, so it differs between boots too.
    running = handle and kernel32.WaitForSingleObject(handle, 0) == WAIT_TIMEOUT
    return Process(pid, str(_times(handle)[0])) if running else None


def _times(handle: Handle) -> list[int]:
    """Returns a process's start and end, and its time in the kernel and outside, in tenths of a microsecond."""
    times = [c_uint64() for _ in range(4)]
    kernel32.GetProcessTimes(handle, *map(byref, times))
    return [time.value for time in times]


def _snapshot() -> Iterator[tuple[int, int]]:
    with kernel32.CreateToolhelp32Snapshot(SNAP_PROCESSES, 0) as snapshot:
        entry = _ProcessEntry(size=sizeof(_ProcessEntry))
        if not kernel32.Process32FirstW(snapshot, byref(entry)):
            raise last_error()
        yield entry.pid, entry.parent
        while kernel32.Process32NextW(snapshot, byref(entry)):
            yield entry.pid, entry.parent


def _owner(pid: int) -> bytes:
    """Returns its user's SID, or nothing."""
    with _open(pid) as handle, Handle() as token:
        answer = (c_size_t * 32)()
        if not advapi32.OpenProcessToken(handle, TOKEN_QUERY, byref(token)):
            return b""
        if not advapi32.GetTokenInformation(token, TOKEN_USER, answer, sizeof(answer), byref(c_uint32())):
            return b""
        return ctypes.string_at(answer[0], advapi32.GetLengthSid(c_void_p(answer[0])))


def _parameters(handle: Handle) -> int:
    basic = (c_size_t * 6)()
    if sizeof(c_void_p) != 8 or ntdll.NtQueryInformationProcess(handle, 0, basic, sizeof(basic), None):
        return 0
    return _number(handle, basic[1] + PARAMETERS)


def _number(handle: Handle, address: int) -> int:
    return int(struct.unpack("<Q", _read(handle, address, 8) or bytes(8))[0])


def _read(handle: Handle, address: int, size: int) -> bytes:
    data = ctypes.create_string_buffer(size)
    return data.raw if kernel32.ReadProcessMemory(handle, c_void_p(address), data, c_size_t(size), None) else b""
