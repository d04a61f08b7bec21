"""A host whose clock is wrong. Namespaces cannot shift the time of day, and libfaketime breaks Python's sleep()."""

from tests.support.cluster import run
from tests.support.needs import need_program
from tests.support.setups import at_login

_SOURCE = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (!failed && clock == CLOCK_REALTIME) now->tv_sec += SHIFT;
    return failed;
}
"""


def shift_clock(cluster, host, seconds):
    """For every program that is started over SSH."""
    library = cluster.home(host) / "clock.so"
    compiler = [need_program("cc"), "-shared", "-fPIC", f"-DSHIFT={seconds}", "-o", library, "-x", "c", "-"]
    run(compiler, input=_SOURCE, text=True, check=True)
    at_login(cluster, host, "export LD_PRELOAD=~/clock.so")
