import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="package")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens HTML from a file, and fails on any error, dialog or request that it causes."""
    faults = []

    def opened(html, **options):
        (tmp_path / "report.html").write_text(html, encoding="utf-8")
        page = browser.new_page(offline=True, **options)
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda fault: faults.append(fault))
        page.on(
            "request", lambda request: request.url.endswith("report.html") or faults.append(request)
        )
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield opened
    assert faults == []
