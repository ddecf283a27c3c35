"""How a reader states the lines that it knows, and how they are found.

A reader is a module of functions under `@on(keyword, pattern)`. In a pattern a space stands for
any white space or none, which is what wraps and lost newlines leave, and `<size>`, `<int>` and
`<float>` capture numbers. The function gets the log's state, the evidence, and the captured groups.
Of a long log only some parts are read, so a reader also names its words with `search_for`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

from ahocorasick_rs import AhoCorasick

from snugfit.logs.sieve import Keyword
from snugfit.logs.state import Hit, LogState
from snugfit.logs.unwrap import Passage
from snugfit.records.incident import Evidence, Phase, Sign
from snugfit.records.sizes import parse_size

Handler = TypeVar("Handler", bound=Callable[..., object])

_PLACEHOLDERS = {
    "size": r"\d{1,20}(?:\.\d{1,9})?(?:\s*(?:[KMGTPE]i?B|bytes)|\x20?B(?!in)|[KMGT](?![a-z]))?",
    "int": r"\d{1,20}",
    "float": r"\d{1,9}(?:\.\d{1,20})?",
}
_CONVERTERS: dict[str, Callable[[str], float]] = {"size": parse_size, "int": int, "float": float}
_LONGEST_QUOTE = 400
_REACH = 600  # Characters on each side of a keyword. Its pattern must be able to match within them.
_RECORD_PREFIX_END = re.compile(r"\.(?:cc|h):\d+\] ")


@dataclass
class Rule:
    keywords: tuple[str, ...]  # The pattern is tried only near these, if there are any.
    source: str
    handle: Callable[..., object]
    once: bool = False  # Only its first match in a passage matters.
    is_slow: bool = False  # It is tried only on the lines that have a keyword.

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        numbers = count()
        source = re.sub(
            "<(size|int|float)>",
            lambda kind: f"(?P<{kind[1]}_{next(numbers)}>(?>{_PLACEHOLDERS[kind[1]]}))",
            self.source.replace(" ", r"\s*+"),
        )
        return re.compile(source, re.ASCII)

    def matches(self, text: str, places: list[int]) -> Iterator[re.Match[str]]:
        """`places` are those of its keywords, in order."""
        if self.is_slow:
            stop = 0
            for place in places:
                if place >= stop:
                    stop = text.index("\n", place)
                    yield from self.pattern.finditer(text, text.rindex("\n", 0, place), stop)
            return
        position = 0
        for start, stop in _around(places) if places else [(0, len(text))]:
            position = max(position, start)
            while found := self.pattern.search(text, position, stop):
                # It may go on, or look ahead, past the end of the span.
                whole = self.pattern.match(text, found.start())
                position = max(whole.end() if whole else 0, found.start() + 1)
                if whole:
                    yield whole

    def values(self, match: re.Match[str]) -> list[Any]:
        values: list[Any] = list(match.groups())
        for name, number in self.pattern.groupindex.items():
            if values[number - 1] is not None:
                values[number - 1] = _CONVERTERS[name.partition("_")[0]](values[number - 1])
        return values


def _around(places: list[int]) -> Iterator[tuple[int, int]]:
    first = last = places[0]
    for place in places:
        if place - last > 2 * _REACH:
            yield first - _REACH, last + _REACH
            first = place
        last = place
    yield first - _REACH, last + _REACH


_RULES: list[Rule] = []
KEYWORDS: list[Keyword] = []


def search_for(*phrases: str, always_read: str | None = None) -> None:
    """Phrases that mark a part of a long log as worth reading. They must be rare in other lines.

    A line that keeps coming back is soon skipped, unless the text around it matches `always_read`.
    """
    pattern = re.compile(always_read.encode()) if always_read else None
    KEYWORDS.extend(Keyword(phrase.encode(), pattern) for phrase in phrases)


def on(
    keywords: str, pattern: str, once: bool = False, is_slow: bool = False
) -> Callable[[Handler], Handler]:
    def register(handle: Handler) -> Handler:
        _RULES.append(Rule(tuple(keywords.split()), pattern, handle, once, is_slow))
        return handle

    return register


def note(sign: Sign, keywords: str, pattern: str, framework: str | None = None) -> None:
    """A line that says one thing, with no figures."""

    @on(keywords, pattern)
    def handle(log: LogState, hit: Hit) -> None:
        log.note(sign, hit)
        log.mention(framework)


def refusal(
    keywords: str,
    pattern: str,
    *,
    framework: str | None = None,
    program: str | None = None,
    pool: str | None = None,
    phase: Phase | None = None,
    sign: Sign | None = None,
) -> None:
    """A line that says memory ran out. Its one `<size>`, if it has one, is the request's."""

    @on(keywords, pattern)
    def handle(log: LogState, hit: Hit, size: int | None = None) -> None:
        failure = log.error(hit, framework, size)
        failure.phase = failure.phase or phase
        if program:
            log.name_program(program)
        if pool:
            failure.pool.setdefault("name", pool)
        if sign:
            failure.signs.setdefault(sign, hit.evidence)


def recovery(keywords: str, pattern: str) -> None:
    """A line that shows the program to have got past the refusals before it."""
    on(keywords, pattern)(LogState.recover)


def program(name: str, keywords: str, pattern: str) -> None:
    """A line that shows which program wrote the log. `name` is its table's in causes/programs."""
    on(keywords, pattern, once=True)(lambda log, _: log.name_program(name))


def figures(keywords: str, pattern: str, name: str) -> None:
    """A line with one figure for the field `name` of `Serving`."""
    on(keywords, pattern)(lambda log, _, value: log.serving.update({name: value}))


class _Found(NamedTuple):
    start: int
    order: int
    match: re.Match[str]


def scan(
    passage: Passage, log: LogState, between: Callable[[LogState, str, int, int], None]
) -> None:
    """Hands each known line to its reader, in order, and the text between them to `between`."""
    text = "\n" + "\n".join(passage.lines) + "\n"
    log.stream = passage.stream
    place, position = -1, 0
    for start, order, match in sorted(_matches(text), key=lambda found: found[:2]):
        between(log, text, position, start)
        place += text.count("\n", position, start)
        position = start
        line = min(place + (text[start] == "\n"), len(passage.lines) - 1)
        quote = _quote(passage.lines[line], match[0])
        hit = Hit(Evidence(passage.numbers[line], quote), text, start)
        _RULES[order].handle(log, hit, *_RULES[order].values(match))
    between(log, text, position, len(text))


def _matches(text: str) -> Iterator[_Found]:
    searcher, orders = _keywords()
    places: dict[int, list[int]] = {n: [] for n, rule in enumerate(_RULES) if not rule.keywords}
    for keyword, place, _ in searcher.find_matches_as_indexes(text, overlapping=True):
        places.setdefault(orders[keyword], []).append(place)
    for order, found in places.items():
        rule = _RULES[order]
        for match in islice(rule.matches(text, sorted(found)), 1 if rule.once else None):
            yield _Found(match.start(), order, match)


@cache
def _keywords() -> tuple[AhoCorasick, list[int]]:
    """A searcher for every rule's keywords, and the rule of each."""
    pairs = [(keyword, n) for n, rule in enumerate(_RULES) for keyword in rule.keywords]
    return AhoCorasick([keyword for keyword, _ in pairs]), [order for _, order in pairs]


def _quote(line: str, matched: str) -> str:
    """The line without its record prefix. Of a very long one, the part that matched."""
    if len(line) > _LONGEST_QUOTE * 3:
        line = matched
    prefix = _RECORD_PREFIX_END.search(line, 0, 270)
    return line[prefix.end() if prefix else 0 :].strip()[:_LONGEST_QUOTE]
