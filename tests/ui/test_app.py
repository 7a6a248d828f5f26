"""Tests the web UI in Chromium. Set JAXKV_SCREENSHOTS to a directory to save screenshots."""

import json
import os
import shutil
from pathlib import Path

import pytest

import jaxkv
from jaxkv.ui.walkthrough import Walkthrough

pytestmark = pytest.mark.reference
sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect


@pytest.fixture(scope="module")
def app(small_lm):
    blocks = jaxkv.launch_ui(small_lm)
    yield blocks
    blocks.close()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(app, browser, request):
    """A browser page with the web UI open. A request to any other host is aborted, and fails the test."""
    external_urls = []

    def abort_request(route):
        external_urls.append(route.request.url)
        route.abort()

    with browser.new_context() as context:
        context.route(lambda url: not url.startswith(app.local_url), abort_request)
        page = context.new_page()
        page.goto(app.local_url)
        expect(page.locator("#report")).to_contain_text("4,294,967,296 bytes")
        yield page
        if directory := os.environ.get("JAXKV_SCREENSHOTS"):
            page.screenshot(path=Path(directory) / f"{request.node.name}.png", full_page=True)
    assert external_urls == []


def select_option(page, label, text, keys=("Enter",)):
    """Type `text` key by key, since the dropdown filters its options on key presses, and press `keys`."""
    dropdown = page.get_by_label(label, exact=True)
    dropdown.fill(text[:-7])
    dropdown.press_sequentially(text[-7:])
    for key in keys:
        dropdown.press(key)


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def enter_prompt(page, prompt):
    page.get_by_role("tab", name="Token by token").click()
    page.get_by_label("Prompt").fill(prompt)


def test_a_port_in_use_is_rejected_by_number(app):
    with pytest.raises(jaxkv.JaxkvError, match=f"port {app.server_port} is in use"):
        jaxkv.launch_ui(port=app.server_port)


def test_server_is_loopback_only_without_analytics(app):
    assert app.local_url.startswith("http://127.0.0.1:")
    assert not app.share
    assert not app.analytics_enabled


def test_calculator_updates_report_from_form(page, tmp_path):
    report = page.locator("#report")
    expect(page.locator("#plot img")).to_be_visible()

    select_option(page, "Model", "llama-2-7b")
    page.get_by_label("Context").fill("4,096")
    expect(report).to_contain_text("2,147,483,648 bytes")
    page.get_by_label("KV heads").fill("8")
    select_option(page, "Device or memory", "12 GiB")
    expect(report).to_contain_text("536,870,912 bytes")
    expect(report).to_contain_text("of 12.9 GB")
    expect(page.locator("#sweep")).to_contain_text("8 GQA (current)")
    expect(page.locator("#sweep caption")).to_contain_text("Allocated cache")

    page.get_by_label("KV budget").fill("1k")
    expect(report).to_contain_text("134,217,728 bytes")
    page.get_by_label("KV budget").fill("")

    page.get_by_label("Batch size").fill("<b>0</b>")
    expect(report).to_have_text("Batch size must be a whole number, such as 4096 or 32k, not '<b>0</b>'")
    page.get_by_label("Batch size").fill("2")
    directory = tmp_path / "<i>model"
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1}))
    select_option(page, "Model", str(directory))
    expect(report).to_contain_text("2 sequences x 1 layer x 4,096 slots x 32 KV heads")
    expect(report.locator(".caption")).to_contain_text(f"{directory}: 2 sequences")


def test_selecting_a_model_replaces_earlier_dimensions(page):
    report, kv_heads = page.locator("#report"), page.get_by_label("KV heads")
    select_option(page, "Model", "mistral-7b")
    expect(page.get_by_label("Sliding window")).to_have_value("4,096")
    kv_heads.fill("32")
    page.get_by_label("Weight size").fill("1GB")
    expect(report.locator(".modified")).to_have_text("Modified: KV heads 32 instead of 8; Weight size 1GB.")
    expect(report).to_contain_text("mistral-7b (modified):")

    page.get_by_label("Context").fill("128k")
    page.get_by_label("Model", exact=True).click()
    page.get_by_role("option", name="llama-3.1-8b").click()
    expect(report).to_contain_text("llama-3.1-8b: 1 sequence of 131,072 tokens")
    expect(report.locator(".total")).to_have_text("17.2 GB")
    expect(kv_heads).to_have_value("8")
    expect(page.get_by_label("Sliding window")).to_have_value("")

    kv_heads.fill("32")
    expect(report.locator(".total")).to_have_text("68.7 GB")
    click_button(page, "Reset")
    expect(report.locator(".total")).to_have_text("17.2 GB")
    expect(report).not_to_contain_text("odified")


def test_enter_commits_typed_text_unless_an_option_is_highlighted(page):
    report = page.locator("#report")
    select_option(page, "Cache dtype", "float16")
    expect(report).to_contain_text("tokens in float16")
    select_option(page, "Device or memory", "0")
    expect(report).to_contain_text("Device or memory must be")
    select_option(page, "Device or memory", "a100", ["ArrowDown", "ArrowDown", "Enter"])
    expect(report).to_contain_text("A100 80GB")
    select_option(page, "Weight dtype", "int", ["ArrowDown", "Enter"])
    expect(report).to_contain_text(f"{jaxkv.cache_size('llama-3.1-8b', weights='int8').weight_bytes:,} bytes")


def test_stepper_advances_runs_to_end_and_restarts(page):
    page.get_by_role("tab", name="Token by token").click()
    text, next_token = page.locator("#text"), page.get_by_role("button", name="Next token")
    next_token.click()
    expect(text).to_contain_text("the prompt has 24 tokens, and the maximum is 15")

    page.get_by_label("Prompt").fill("<i>a")
    next_token.click()
    expect(text).to_contain_text("Step 1: the cache holds 4 of 16 tokens")
    expect(text.locator(".tokens .input")).to_have_text(list("<i>a"))
    next_token.click()
    expect(text.locator(".tokens .cached")).to_have_text(list("<i>a"))

    click_button(page, "Run to the end")
    expect(page.locator("#cost")).to_contain_text("the same token in 12 of 12 steps")
    expect(text).to_contain_text("Finished")
    click_button(page, "Restart")
    expect(text).to_contain_text("Step 1:")


def test_run_does_not_block_another_tab_and_stops(page, monkeypatch):
    advance = Walkthrough.advance
    monkeypatch.setattr(Walkthrough, "is_finished", False)
    monkeypatch.setattr(Walkthrough, "advance", lambda self: len(self.tokens) < 15 and advance(self))
    enter_prompt(page, "abc")
    click_button(page, "Run to the end")  # never finishes
    expect(page.locator("#text")).to_contain_text("Step")

    other_page = page.context.new_page()
    other_page.goto(page.url)
    enter_prompt(other_page, "xy")
    click_button(other_page, "Next token")
    expect(other_page.locator("#text .tokens .input")).to_have_text(["x", "y"])

    restart_button = page.get_by_role("button", name="Restart")
    expect(restart_button).to_be_disabled()
    click_button(page, "Stop")
    expect(restart_button).to_be_enabled()


def test_tables_and_plots_fit_narrow_viewports(page):
    def check_layout():
        for width in (400, 700, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            for table in page.locator(".table-container:visible").all():
                assert table.evaluate("element => element.scrollWidth <= element.clientWidth")
                assert table.evaluate("element => element.getBoundingClientRect().right") <= width
            for image in page.locator(".matplotlib img:visible").all():
                scale = image.evaluate("element => element.clientWidth / element.naturalWidth")
                assert scale * 130 * 10 / 72 >= 10  # the height in pixels of 10 pt text at 130 dpi

    select_option(page, "Cache dtype", "int8/int4")
    expect(page.locator("#sweep")).to_contain_text("int8/int4")
    expect(page.locator("#plot img")).to_be_visible()
    check_layout()
    enter_prompt(page, "abc")
    click_button(page, "Next token")
    expect(page.locator(".matplotlib img:visible")).to_have_count(2)
    check_layout()
