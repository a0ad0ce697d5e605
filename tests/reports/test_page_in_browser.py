import shutil

import pytest

from dpdoctor.reports.html import fragment, page
from tests.reports import saved_runs
from tools.screenshots import BROWSER_FLAGS

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def shared_tab():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=BROWSER_FLAGS)
        yield browser.new_page(offline=True)
        browser.close()


@pytest.fixture
def show(shared_tab, tmp_path):
    """Opens a page from a file. It must then neither log an error nor ask for anything else."""
    tab, file, trouble = shared_tab, tmp_path / "page.html", []
    listeners = {
        "console": lambda message: trouble.append(message.text),
        "pageerror": lambda error: trouble.append(str(error)),
        "request": lambda request: request.url == file.as_uri() or trouble.append(request.url),
    }

    def open_page(text, width=1080):
        file.write_text(text, encoding="utf-8")
        tab.mouse.move(0, 0)
        tab.set_viewport_size({"width": width, "height": 900})
        tab.goto(file.as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert trouble == []


def categories(tab):
    return [text.strip() for text in tab.locator(".holdings tbody tr:visible th").all_inner_texts()]


def test_hovering_over_a_category_shows_its_tensors_and_lines(show):
    tab = show(page(saved_runs.measured()))
    everything, height = categories(tab), tab.evaluate("document.body.offsetHeight")
    tab.locator('.bar [title^="outputs, loss"]').hover()
    assert categories(tab) == ["loss", "loss", "gathered-output"]
    assert "logits = model(tokens)" in tab.locator(".holdings").inner_text()
    assert tab.evaluate("document.body.offsetHeight") == height
    tab.mouse.move(0, 0)
    assert categories(tab) == everything


def test_choosing_sorting_and_zooming_work_by_keyboard(show):
    tab = show(page(saved_runs.measured()))
    everything = categories(tab)
    for key in "Tab", "Enter", "Tab", "Shift+Tab":
        tab.keyboard.press(key)
    tab.get_by_role("button", name="GPU 1").focus()
    assert sorted(categories(tab)) == ["parameter", "replica"]
    tab.keyboard.press("Escape")
    assert categories(tab) == everything
    tab.keyboard.press("Enter")
    assert categories(tab)[0] == "backward-temporary"
    tab.keyboard.press("Enter")
    assert categories(tab)[-1] == "backward-temporary"
    tab.get_by_role("button", name="step 2").press("Enter")
    step, axis = tab.locator(".step", has_text="step 2").bounding_box(), tab.locator(".axis").bounding_box()
    assert (step["x"], step["width"]) == pytest.approx((axis["x"], axis["width"]), abs=1)


def test_it_follows_the_colour_scheme_and_no_category_differs_by_colour_alone(show):
    tab = show(page(saved_runs.measured()))
    brightness = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    tab.emulate_media(color_scheme="dark")
    assert tab.evaluate(brightness) < 50
    tab.emulate_media(color_scheme="light")
    assert tab.evaluate(brightness) > 200
    swatches = tab.locator(".legend").first.locator(".swatch")
    patterns = swatches.evaluate_all("all => all.map(swatch => getComputedStyle(swatch).backgroundImage)")
    assert len(set(patterns)) == len(patterns) > 4


def test_a_comparison_is_side_by_side_and_fits_a_phone(show):
    tab = show(page(saved_runs.comparison()))
    left, right = (arm.bounding_box() for arm in tab.locator(".arms > div").all())
    assert left["y"] == right["y"]
    assert tab.locator("h1").inner_text() == "Switch to DDP."
    assert "Launch with torchrun." in tab.locator("main").inner_text()
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.locator(".arm > summary").first.click()
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_users_text_is_only_text(show):
    tab = show(page(saved_runs.hostile()), width=360)
    assert tab.locator("h1").inner_text() == f"The script failed at {saved_runs.SPELLED_OUT}:1."
    assert tab.evaluate("[window.hit, document.images.length, document.scripts.length]") == [None, 0, 1]
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_notebook_fragment_works_in_its_sandbox(show):
    frame = show(f'<meta charset="utf-8">{fragment(saved_runs.hostile())}').frame_locator("iframe[sandbox]")
    frame.get_by_role("button", name="weights").first.press("Enter")
    assert sorted(categories(frame)) == ["parameter", "replica"]
