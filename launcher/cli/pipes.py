"""Ending a command that waits for output when nothing reads its output any more."""

import os
import select
import stat
import sys
import threading


def exit_when_unread() -> None:
    """Exit as on a broken pipe once stdout's reader has gone, as `head` does. A write would tell too late, or never."""

    def wait() -> None:
        poller = select.poll()
        poller.register(sys.stdout, select.POLLHUP)  # Linux reports it unasked, but macOS does not
        if any(event & (select.POLLERR | select.POLLHUP) for _, event in poller.poll()):
            os._exit(141)

    if os.name != "nt" and stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode):
        threading.Thread(target=wait, daemon=True).start()
