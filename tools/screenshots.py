"""Makes the manual's report pictures from a saved run. It needs Playwright, Pillow, and Chromium on PATH.

python tools/screenshots.py tests/data/runs/format1_cuda_with_patch.json.gz
"""

from __future__ import annotations

import argparse
import io
import re
import shutil
from pathlib import Path

from rich.console import Console

from dpdoctor.errors import BadInput
from dpdoctor.record.files import load_run
from dpdoctor.record.run import Run
from dpdoctor.reports import html, terminal

IMAGES = Path(__file__).resolve().parent.parent / "docs" / "images"
COLUMNS = 100
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def terminal_svg(run: Run) -> str:
    console = Console(record=True, width=COLUMNS, file=io.StringIO(), force_terminal=True, color_system="truecolor")
    for part in terminal.render(run, COLUMNS, with_traceback=False):
        console.print(part, crop=False)
    svg = console.export_svg(title="dpdoctor profile", unique_id="report")
    # Rich links to a font on the web; the reader's own monospace font serves as well.
    return re.sub(r"\s*@font-face\s*\{.*?\}", "", svg, flags=re.DOTALL)


def save_page(run: Run, chromium: str, target: Path) -> None:
    from PIL import Image
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        tab = browser.new_page(viewport={"width": 1080, "height": 800}, offline=True)
        tab.set_content(html.page(run))
        whole = Image.open(io.BytesIO(tab.screenshot(full_page=True)))
        charts = tab.locator("section:has(.zoom)").bounding_box()
        end = tab.evaluate("document.querySelector('.beside, footer').offsetTop")
        browser.close()
    # The page is too tall for one picture, so the charts go beside the first part.
    fold = round(charts["y"]) - 15 if charts else end
    picture = Image.new("RGB", (whole.width * 2, max(fold, end - fold)), "white")
    picture.paste(whole, (0, 0))
    picture.paste(whole.crop((0, fold, whole.width, max(end, fold))), (whole.width, 0))
    # A palette makes the file much smaller.
    picture.quantize(256).save(target, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a file from `dpdoctor profile --json`, gzipped or not")
    parser.add_argument("--into", type=Path, default=IMAGES, help="the folder for report.svg and page.png")
    arguments = parser.parse_args()
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        parser.error("Chromium is not on PATH.")
    try:
        run = load_run(arguments.run)
    except BadInput as error:
        parser.error(str(error))
    arguments.into.mkdir(parents=True, exist_ok=True)
    (arguments.into / "report.svg").write_text(terminal_svg(run), encoding="utf-8")
    save_page(run, chromium, arguments.into / "page.png")


if __name__ == "__main__":
    main()
