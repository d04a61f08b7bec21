"""The system's Chromium, without a window."""

import contextlib

from tests.support.needs import need_full_suite, need_module, need_program


@contextlib.contextmanager
def chromium():
    need_full_suite("a browser")
    need_module("playwright")
    from playwright.sync_api import sync_playwright

    program = need_program("chromium")
    # No name resolves, so that neither a page nor the browser's own services can reach another host.
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=flags) as browser:
        yield browser
