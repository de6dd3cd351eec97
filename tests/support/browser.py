"""Headless Chromium, for the viewer's tests and benchmark. Run them in a network namespace."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

_QUIET = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)


@contextmanager
def chromium():
    if not (path := shutil.which("chromium")):
        raise RuntimeError("The viewer is tested in `chromium`, which is not on PATH. Install it.")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=_QUIET.split())
        with closing(launched) as browser:
            yield browser
