"""ONNX Runtime's arena."""

import re

from snugfit.logs.failure import Failure
from snugfit.logs.scan import note, on
from snugfit.logs.story import Hit, Story
from snugfit.records.incident import Sign

NAME = "onnxruntime"
_NODE = re.compile(r"(?s).*running\s*(\w+?)\s*node\.\s*Name:\s*'([^']*)'")

note(Sign.MISSING_LIBRARY, "CUDAExecutionProvider", "Failed to create CUDAExecutionProvider", NAME)
note(Sign.CPU_BUILD, "CUDAExecutionProvider", "'CUDAExecutionProvider' is not in available", NAME)


@on("buffer", r"Failed to allocate memory for requested buffer of size <int>")
def _refused(story: Story, hit: Hit, size: int | None) -> Failure:
    node = _NODE.match(hit.before(600))
    failure = story.error(hit, NAME, size, op=f"{node[2]} ({node[1]})".strip() if node else None)
    if re.search(r"(?i)initiali[sz]", hit.before(500)):
        failure.request["op"] = failure.request["op"] or "session initializer"
    return failure


@on("smaller", r"Available memory of \d+ is smaller than requested bytes of <int>")
def _capped(story: Story, hit: Hit, size: int) -> None:
    _refused(story, hit, size).signs[Sign.CAPPED] = hit.evidence


@on("Message:", r"Status Message: (?:bad allocation|std::bad_alloc)")
def _host_refused(story: Story, hit: Hit) -> None:
    _refused(story, hit, None).signs[Sign.RAM_REFUSED] = hit.evidence
