import pytest

import snugfit
from snugfit.report.html import diagnosis_page, replay_page
from tests.samples import EXAMPLE, MIB, dump, torch_error

PIXEL = (
    "(x) => [...document.querySelector('canvas').getContext('2d').getImageData(x, 5, 1, 1).data]"
)


def hover(page, across, down):
    canvas = page.locator("canvas")
    box = canvas.bounding_box()
    canvas.hover(position={"x": box["width"] * across, "y": box["height"] * down})
    return page.inner_text("#tip")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 1100), ("light", 340)])
def test_the_verdict_leads_and_the_heap_is_drawn_within_the_window(
    cli, open_page, tmp_path, scheme, width
):
    cli("explain", "--html", tmp_path / "out.html", EXAMPLE)
    page = open_page(
        (tmp_path / "out.html").read_text(),
        color_scheme=scheme,
        viewport={"width": width, "height": 700},
    )
    assert "No batch size will fit" in page.inner_text("h1")
    assert page.locator("h2").all_inner_texts() == [
        "What to do",
        "The heap",
        "Who holds it",
        "Evidence",
    ]
    assert "float32[7500, 7500]" in hover(page, 0.5, 0.1)
    assert page.evaluate(PIXEL, 200)[3] == 255
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (paper == "rgb(255, 255, 255)") == (scheme == "light")


def test_the_request_is_to_scale_beside_the_largest_hole(open_page):
    page = open_page(diagnosis_page(snugfit.explain(dump(100 * MIB, [20 * MIB] * 4, 80 * MIB))))
    request, hole = (
        page.locator(f".bars .{kind}").bounding_box()["width"] for kind in ("request", "free")
    )
    assert request / hole == pytest.approx(4, abs=0.05)


def test_each_of_100_000_chunks_can_be_reached(open_page):
    page = open_page(diagnosis_page(snugfit.explain(dump(100_000 * 512, [512] * 100_000, MIB))))
    address = int(hover(page, 0.5, 0.6).split("at ")[1].split()[0], 16)
    assert (address - 0x7F00_0000_0000) / 512 == pytest.approx(62_500, abs=60)
    assert page.evaluate("document.querySelectorAll('*').length") < 200


def test_markup_in_a_log_stays_text_on_the_page_and_in_a_notebook(open_page):
    file = "</script><img src=x onerror=alert(1)>.py"
    diagnosis = snugfit.explain(torch_error(2, 22, 0.5, 1, f"{file}:forward"))
    assert file in open_page(diagnosis_page(diagnosis)).inner_text("main")
    notebook = open_page(diagnosis._repr_html_())
    assert file in notebook.frame_locator("iframe").locator("main").inner_text()


def test_a_replay_has_a_timeline(open_page):
    trace = snugfit.Trace([MIB] * 4, [0, 1, ~0, 2, 3])
    page = open_page(replay_page(snugfit.replay(trace, 4 * MIB).summary))
    assert page.locator("svg path title").all_text_contents() == ["asked for", "in chunks", "pool"]
