"""The page at /, in Chromium."""

import io
import zipfile

import pytest

from launcher.remote import bundle
from tests.support.browser import chromium
from tests.support.needs import need_module
from tests.support.scripted import HELLO, scripted_api
from tests.support.waiting import wait_until

need_module("playwright")

from playwright.sync_api import expect  # noqa: E402

expect.set_options(timeout=120_000)
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> **世界**'


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, api):
    with browser.new_context() as context:
        context.set_default_timeout(120_000)
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(api.url) or problems.append(request.url))
        page.goto(api.url)
        page.get_by_label("This server needs its API key").fill(api.key)
        page.get_by_role("button", name="Use key").click()
        expect(page.get_by_role("status")).to_have_text("Online")
        yield page
        assert problems == []


def ask(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_every_file_of_the_page_is_shipped_to_hosts():
    files = {f"launcher/serve/api/page/{path.name}" for path in (bundle.PACKAGE / "serve/api/page").iterdir()}
    assert "launcher/serve/api/page/index.html" in files
    assert files <= set(zipfile.ZipFile(io.BytesIO(bundle.archive())).namelist())


def test_a_chat_streams_stops_and_remembers_and_the_models_markup_stays_text(page, api):
    api.engine.say(None, "Again.")
    ask(page, "Hello")
    wait_until(lambda: api.engine.requests, "the request")
    tokens = api.engine.tokenizer.encode(f"<think><b>Hmm</b></think>{MARKUP}")
    api.engine.write(api.engine.requests[0], tokens, [None] * len(tokens))
    expect(page.locator(".content")).to_have_text(MARKUP)
    expect(page.locator(".thinking div")).to_have_text("<b>Hmm</b>")
    assert (page.locator("#messages :is(img, script, b)").count(), page.title()) == (0, "tiny")
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: api.engine.requests[0].number in api.engine.cancelled, "the request to be cancelled")
    ask(page, "More")
    expect(page.locator(".note").last).to_contain_text("7 tokens")
    assert api.engine.prompt == f"<s>user: Hello\n<s>assistant: {MARKUP}\n<s>user: More\n<s>assistant:"
    ask(page, "x" * 7000)
    expect(page.locator(".note").last).to_contain_text("prompt is too long")


def test_the_pipeline_is_live_and_fits_a_phone_in_dark_mode(page, api):
    expect(page.locator(".host")).to_have_text(["first", "<i>second</i>"])
    expect(page.locator(".layers")).to_contain_text(["19 of 30", "29 of 30"])
    expect(page.locator(".memory")).to_have_text(["9.4 GB", "512 MB"])

    def shows_work():
        first = api.engine.reports[0]
        api.engine.reports[0] = first._replace(busy_seconds=first.busy_seconds + 1000)
        return page.locator(".busy").all_inner_texts() == ["100% busy", "0% busy"]

    wait_until(shows_work, "the first stage to be shown as busy", timeout=120)
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    api.engine.say("w" * 300)
    ask(page, "Hello")
    expect(page.locator(".note")).to_contain_text("301 tokens")
    for selector in (".assistant", "#question", "#send", "#clear"):
        box = page.locator(selector).bounding_box()
        assert (box["x"] >= 0, box["x"] + box["width"] <= 360) == (True, True), selector
    expect(page.locator("#send")).to_be_in_viewport()
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 27)")


def test_a_page_of_another_origin_can_call_the_api_only_if_it_is_listed(browser, api):
    post = """([url, messages, mode]) => fetch(url, {method: "POST", mode, body: JSON.stringify({messages})})
        .then((response) => response.status)"""
    with browser.new_context() as context, scripted_api() as closed, scripted_api(cors=api.url) as opened:
        page = context.new_page()
        page.goto(f"{api.url}/health")
        assert page.evaluate(post, [f"{opened.url}/v1/chat/completions", HELLO, "cors"]) == 200
        page.evaluate(post, [f"{closed.url}/v1/chat/completions", HELLO, "no-cors"])
        assert (len(opened.engine.requests), closed.engine.requests) == (1, [])
