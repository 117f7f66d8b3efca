"""The page of a report, in a real browser: Chromium, found on the PATH or named by CHROMIUM."""

import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from dataset_checks.teleop import JOINTS, teleop
from files.verdicts_0_3 import FILE
from playwright.sync_api import expect, sync_playwright

import tensorspecs as ts

MARKUP = "</script><img src=x onerror=alert(1)>{{7*7}}"
LABELS = [JOINTS[0], MARKUP, *JOINTS[2:]]


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    assert path, "CI must install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page") / "<b>arm"
    folder.mkdir()
    for number in range(30):
        state, action = teleop(number, 200 + number)
        if number == 4:
            state[100, 1] += 150
        if number == 11:
            state[:, 3] += 15
        if number == 25:
            action[50:60, 0] = np.nan
        top = np.zeros((len(state), 3, 6, 8), np.uint8)
        top[:, 0] = 200
        np.savez(folder / f"episode_{number}.npz", state=state, action=action, top=top)
    arm = ts.Unbounded(6, labels=LABELS)
    camera = ts.Bounded(0, 255, (3, 6, 8), dtype=torch.uint8)
    return ts.check_dataset(folder, ts.Composite(state=arm, action=arm, top=camera))


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of a report offline. It must load nothing else, and raise no error."""
    context, trouble, file = browser.new_context(offline=True), [], tmp_path / "report.html"

    def open_page(report):
        file.write_text(report.to_html(), "utf-8")
        page = context.new_page()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda sent: sent.url == file.as_uri() or trouble.append(sent.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    context.close()
    assert trouble == []


def listed(page):
    return [
        int(name.split()[-1]) for name in page.locator(".row > :nth-child(2)").all_inner_texts()
    ]


def test_episodes_are_filtered_and_sorted(show, report):
    page = show(report)
    assert listed(page)[:5] == [25, 4, 11, 0, 1]
    page.get_by_role("button", name="Show more").click()
    assert len(listed(page)) == 30
    page.get_by_label("Sort").select_option("longest first")
    assert listed(page)[:3] == [29, 28, 27]
    page.get_by_label("27 keep").uncheck()
    assert listed(page) == [25, 11, 4]
    expect(page.get_by_label("to copy")).to_have_value("[4, 11, 25]")
    for words, found in (("Wrist higher", [11]), ("4", [4]), ("nothing", []), ("", [25, 11, 4])):
        page.get_by_label("Search").fill(words)
        assert listed(page) == found
    page.get_by_label("Rule").select_option("spike")
    assert listed(page) == [4]


def test_a_finding_opens_by_keyboard_with_its_rows_marked(show, report):
    page = show(report)
    page.get_by_label("Sort").focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".finding")).to_contain_text(f"({MARKUP}) spikes by 150")
    for part in ("polygon.band", "polyline.partner"):
        expect(page.locator(part)).to_be_visible()
    points = page.locator("polyline.own").get_attribute("points").split()
    peak, _ = min((tuple(map(float, point.split(","))) for point in points), key=lambda at: at[1])
    marked = page.locator("rect.marked[x]")
    middle = float(marked.get_attribute("x")) + float(marked.get_attribute("width")) / 2
    assert peak == pytest.approx(middle, abs=0.1)


def test_labels_and_paths_stay_text(show, report):
    page = show(replace(report, notes=(MARKUP,)))
    expect(page.locator("#notes li")).to_have_text(MARKUP)
    expect(page.locator("#problems li").first).to_contain_text("<b>arm")
    expect(page.locator(".joints figcaption")).to_have_text(LABELS * 2)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_a_camera_shows_its_frame(show, report):
    canvas = show(report).get_by_role("img", name="a frame of top")
    read = "c => [c.width, c.height, ...c.getContext('2d').getImageData(0, 0, 1, 1).data]"
    assert canvas.evaluate(read) == [8, 6, 200, 0, 0, 255]


def test_it_fits_a_phone_and_follows_the_theme(show, report):
    page, colors = show(report), set()
    page.set_viewport_size({"width": 340, "height": 700})
    page.locator("summary.row").first.click()
    expect(page.locator("polyline.own")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colors.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colors) == 2


def test_a_stored_report_keeps_its_verdicts_and_plots(show):
    stored = pickle.loads(FILE.read_bytes())
    assert stored.episodes[1].findings[0].rows == range(100, 101)
    page = show(stored)
    page.locator("summary.row").click()
    expect(page.locator("polyline.own")).to_be_visible()


def test_a_report_without_episodes_has_a_page(show):
    page = show(ts.Categorical(3).check(torch.tensor(7)))
    expect(page.locator("h1")).to_contain_text("Failed")
    expect(page.locator("#problems")).to_contain_text("is above 2")
