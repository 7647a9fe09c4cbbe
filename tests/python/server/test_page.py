"""The page, in Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from scripted_model import reciting
from server_process import KEY

FACT = "The port for billing is 48213."
QUESTION = "What is the port for billing?"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=shutil.which("chromium")) as it:
        yield it


@pytest.fixture
def visit(browser):
    """Opens a server's page at a phone's width, and gives the key by keyboard. `fields` go into each request."""
    trouble = []
    with browser.new_context(viewport={"width": 360, "height": 700}) as context:

        def open_page(server, **fields):
            page = context.new_page()
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("dialog", lambda dialog: trouble.append(dialog.message) or dialog.dismiss())
            page.on("request", lambda it: it.url.startswith((server.url, "data:")) or trouble.append(it.url))
            page.route(
                "**/chat/completions",
                lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
            )
            page.goto(server.url)
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.type(KEY + "\n")
            expect(page.locator("#draft")).to_be_focused()
            return page

        yield open_page
    assert not trouble


def say(page, text):
    page.locator("#draft").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("#retry")).to_be_enabled()


def attach(page, name, data):
    page.locator("#files").set_input_files({"name": name, "mimeType": "text/plain", "buffer": data})


def test_a_chat_about_a_file_shows_what_an_edit_costs(visit, default):
    page = visit(default, max_tokens=40)
    notes = f"<b>{FACT}</b>\r\n".replace("<b>", "<b> ").replace("</b>", " </b>") + "Nothing of note.\r\n" * 500
    say(page, "Hello there")
    attach(page, "<i>notes.txt", notes.encode("utf-16"))
    expect(page.locator("#attached")).to_contain_text("<i>notes.txt")
    say(page, QUESTION)
    expect(page.locator(".assistant").last).to_contain_text(FACT)
    assert page.locator(".user pre").text_content() == notes.replace("\r", "")

    page.get_by_role("button", name="Edit").first.press("Enter")
    page.get_by_label("Edited message").fill("Good morning")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Delete").nth(1).press("Enter")
    page.get_by_role("button", name="Retry").press("Enter")
    expect(page.locator("#retry")).to_be_enabled()
    expect(page.locator(".message")).to_have_count(3)
    kinds = page.locator("#context .strip > *").evaluate_all("bars => bars.map(bar => bar.className)")
    assert kinds == ["exact", "computed", "exact"]
    expect(page.locator("#context")).to_contain_text("tokens/s")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.reload()
    expect(page.locator(".user").first).to_contain_text("Good morning")
    page.get_by_role("link", name="Requests").press("Enter")
    expect(page.locator("#requests > li").first).to_contain_text(", in turn 1 of 3")
    assert "morning" not in page.locator("#requests-view").inner_text()


def test_markdown_is_shown_and_html_stays_text(visit, scripted):
    page = visit(scripted, **reciting("markdown"))
    say(page, "<script>alert(2)</script>")
    reply = page.locator(".assistant")
    shown = {tag: reply.locator(tag).all_text_contents() for tag in ("h3", "strong", "ol ul em", "td", "code", "a")}
    assert shown == {
        "h3": ["Plan"],
        "strong": ["Read"],
        "ol ul em": ["think"],
        "td": ["1", "2"],
        "code": ["a<b", "<script>alert(1)</script>"],
        "a": ["Go", "pixel"],
    }
    expect(reply).to_contain_text("<img src=x onerror=alert(1)> pixel snake_case_name")
    expect(page.locator("#messages img, #messages script")).to_have_count(0)


def test_reasoning_is_folded_and_a_refusal_loses_nothing(visit, scripted):
    page = visit(scripted, **reciting("thought"))
    page.get_by_label("Reason first").check()
    say(page, "Hi")
    expect(page.get_by_text("It is 42.")).to_be_visible()
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text("Let me see.")).to_be_visible()
    attach(page, "old.txt", "café".encode("cp1252"))
    expect(page.get_by_role("alert")).to_contain_text("old.txt is not UTF-8")
    say(page, "long " * 2000)
    expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
    expect(page.locator(".message").last).to_contain_text("long long")


def test_escape_stops_a_reply(visit, default):
    page = visit(default, ignore_eos=True)
    page.keyboard.type("Go on\n")
    expect(page.locator("#context")).to_contain_text("wrote")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_role("link", name="Requests").click()
    expect(page.locator("#requests > li").first).to_contain_text("hung up")
