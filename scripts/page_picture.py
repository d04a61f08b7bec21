"""Records docs/page.png from a running server that has no key, such as that of scripts/serve. Needs Chromium.

python -m scripts.page_picture http://127.0.0.1:8100
"""

import re
import sys

from tests.support.browser import chromium
from tests.support.lab import CHECKOUT

QUESTIONS = ["What is the capital of France?", "Describe that city in three sentences."]


def main(url: str) -> None:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1000, "height": 480}, device_scale_factor=1.5)
        page.set_default_timeout(300_000)
        page.goto(url)
        for question in QUESTIONS:
            page.get_by_role("button", name="Send").wait_for()
            page.get_by_label("Message").fill(question)
            page.get_by_label("Message").press("Enter")
        # While the last answer is still being written, so that the stages are busy.
        page.locator(".content").nth(1).filter(has_text=re.compile(r"[\s\S]{150}")).wait_for()
        page.screenshot(path=CHECKOUT / "docs/page.png")


if __name__ == "__main__":
    main(sys.argv[1])
