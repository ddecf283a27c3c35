"""Reports as one HTML file that works offline."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from snugfit.records.diagnosis import Diagnosis, Reading
from snugfit.records.plan import Plan
from snugfit.records.sizes import format_size
from snugfit.records.trace import ReplaySummary
from snugfit.report import drawing, plan_wording, wording

_TEMPLATES = Path(__file__).with_name("templates")


def diagnosis_page(diagnosis: Diagnosis) -> str:
    return page("diagnosis.html", diagnosis=diagnosis)


def readings_page(readings: Sequence[Reading]) -> str:
    return page("readings.html", groups=wording.by_cause(readings), count=len(readings))


def replay_page(replay: ReplaySummary) -> str:
    return page("replay.html", replay=replay)


def plan_page(plan: Plan) -> str:
    return page("plan.html", plan=plan)


def page(template: str, **records: object) -> str:
    return _environment().get_template(template).render(**records)


def write_page(path: Path, html: str) -> None:
    path.write_text(html, encoding="utf-8", errors="replace")


def in_frame(html: str) -> str:
    """For a notebook, where the page's styles and script must keep to themselves."""
    frame = '<iframe sandbox="allow-scripts" srcdoc="{}" style="width:100%;height:42em;border:0">'
    return str(Markup(frame + "</iframe>").format(html))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (_TEMPLATES / "heap.js").read_text("utf-8")
    environment.filters["size"] = format_size
    environment.globals.update(
        wording=wording,
        plan_wording=plan_wording,
        drawing=drawing,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return environment
