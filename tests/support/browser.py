"""Headless Chromium, found on PATH. A test file that imports this is skipped without it."""

import contextlib
import shutil

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=90_000)

# The headless shell opens a page in a third of the time.
_NAMES = ["chromium-headless-shell", "chromium", "chromium-browser"]
_CHROMIUM = next(filter(None, map(shutil.which, _NAMES)), None)
if _CHROMIUM is None:
    pytest.skip("there is no chromium on PATH", allow_module_level=True)


@contextlib.contextmanager
def chromium():
    quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=_CHROMIUM, args=quiet)


def cut_figures(page):
    """The figures in tables that reach past their box's right edge, or the window's."""
    cut = """cells => cells.filter(cell => cell.getBoundingClientRect().right > 1 + Math.min(
        innerWidth, cell.closest(".scroll").getBoundingClientRect().right,
    )).map(cell => cell.textContent)"""
    figures = page.locator("td.number:visible")
    expect(figures.first).to_be_visible()
    return figures.evaluate_all(cut)
