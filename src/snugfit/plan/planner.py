"""Makes the Plan for a Job."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from snugfit import simulator
from snugfit.devices.cards import all_cards, rentable_cards
from snugfit.devices.limits import pool_limit
from snugfit.frameworks.channel import Request
from snugfit.plan import breakdown
from snugfit.plan.command_job import jobs_of
from snugfit.plan.diagnosis import diagnosis_of
from snugfit.plan.largest_batch import largest_batch
from snugfit.plan.outcome import Outcome
from snugfit.plan.pricing import Pricing
from snugfit.plan.ranks import Ranks
from snugfit.records.errors import SnugfitError
from snugfit.records.heap import Kind
from snugfit.records.job import Job
from snugfit.records.plan import Plan
from snugfit.records.sizes import format_size
from snugfit.sizing.target import Target

_BATCH_MARGIN = 0.03  # Of the limit, beyond the top of the range. Real batches vary.
_WIDE_SPREAD = 1.3  # The highest peak over the lowest.
_OLDEST_WORTH_BUYING = 7.5  # A compute capability: older cards lack today's kernels.
_FIT_MODEL = "snugfit.fit_model(model)"

Say = Callable[[str], None]


def plan_command(
    command: Sequence[str], target: Target, say: Say, cards: int = 1, fit_command: str = _FIT_MODEL
) -> Plan:
    """Where several of its processes run a model, the plan is for the one that needs the most."""
    say("Running the job")
    request = Request(
        target, simulated=target.device == "gpu" and simulator.is_built(), cards=cards
    )
    plans, stops = [], []
    with closing(jobs_of(command, request)) as jobs:
        for job in jobs:
            if isinstance(job, str):
                stops.append(job)
            else:
                with Ranks(job, target, say) as ranks:
                    plans.append(plan_job(ranks, target, say, fit_command))
    plan = max(plans, key=lambda one: (one.fits is False, one.required_bytes))
    if stopped := next(filter(None, [*(one.stopped for one in plans), *stops]), None):
        return replace(plan, stopped=stopped, fits=False if plan.fits is False else None)
    return plan


def plan_job(
    job: Job, target: Target, say: Say = lambda _: None, fit_command: str = _FIT_MODEL
) -> Plan:
    """`fit_command` is what the user would type to have this job fitted."""
    if not (trace := job.trace()):
        raise SnugfitError("The job could not be traced.")
    stock = Outcome(trace, target)
    requirement, limit, card = stock.requirement, stock.limit, target.card
    calls = breakdown.calls(requirement)
    peak = breakdown.at_peak(requirement, stock.peak)
    pricing = Pricing(job, stock, say)
    search = partial(_largest_batch, pricing, peak.by_kind.get(Kind.ACTIVATIONS, 0))
    has_no_verdict = trace.unfaithful or (trace.stopped and stock.is_within_limit)
    what_ifs, most = ([], None) if has_no_verdict else pricing.what_ifs(search)
    low, high = requirement.range(stock.required)
    return Plan(
        fits=stock.fits,
        simulated=trace.simulated,
        borderline=stock.fits is not None and low <= (limit or 0) < high,
        peak_bytes=stock.peak,
        required_bytes=stock.required,
        reserved_bytes=requirement.reserved(limit),
        range_bytes=(low, high),
        fragmentation_bytes=stock.required - stock.peak - trace.margin_bytes,
        workspace_bytes=trace.margin_bytes,
        context_bytes=card.total_bytes - pool_limit(card, trace.framework) + trace.outside_bytes
        if card
        else None,
        limit_bytes=limit,
        card=str(card) if card else None,
        ranks=trace.place.ranks,
        device=target.device,
        method=trace.method,
        batch_size=job.batch_size(),
        max_batch_size=most,
        by_kind=peak.by_kind,
        by_layer=peak.by_layer,
        by_line=peak.by_line,
        calls=tuple(calls),
        what_ifs=tuple(pricing.as_record(one, fit_command) for one in what_ifs),
        cards_that_fit=_cards_that_fit(stock, high) if not stock.is_within_limit else (),
        caveats=(*_order_caveat(stock), *_workspace_caveat(stock), *trace.caveats),
        stopped=trace.stopped,
        unfaithful=trace.unfaithful,
        install_hint=trace.install_hint,
        growing=trace.growing,
        diagnosis=diagnosis_of(stock, calls[0], peak.by_kind, most, what_ifs)
        if stock.fits is False
        else None,
        timeline=breakdown.timeline(requirement, limit),
    )


def _largest_batch(pricing: Pricing, activation_bytes: int) -> int | None:
    job, stock = pricing.job, pricing.stock
    batch = job.batch_size()
    if not batch or stock.limit is None or stock.fits is None:
        return None
    outcomes: dict[int, Outcome | None] = {batch: stock}

    def needs(size: int) -> int | None:
        outcome = outcomes[size] = outcomes.get(size) or pricing.outcome(job.with_batch(size))
        return outcome.requirement.range(outcome.required)[1] if outcome else None

    most = largest_batch(
        needs, batch, activation_bytes / batch, int(stock.limit * (1 - _BATCH_MARGIN))
    )
    if most is None:
        return None
    # The margin must not contradict a verdict: the job's own batch, or one sample, may just fit.
    if stock.fits:
        return max(most, batch)
    return most or int(bool((one := outcomes.get(1)) and one.is_within_limit))


def _cards_that_fit(stock: Outcome, needed: int) -> tuple[str, ...]:
    """The smallest for a desktop, and the two smallest to rent."""
    if stock.target.device == "cpu" or stock.trace.stopped or stock.trace.unfaithful:
        return ()
    recent = (card for card in all_cards() if card.capability >= _OLDEST_WORTH_BUYING)
    desktop = [card for card in recent if "GeForce" in card.name and "Laptop" not in card.name]
    fitting = [
        [card for card in cards if needed <= (Outcome(stock.trace, Target(card=card)).limit or 0)]
        for cards in (desktop, rentable_cards())
    ]
    return tuple(map(str, [*fitting[0][:1], *fitting[1][:2]]))


def _workspace_caveat(stock: Outcome) -> tuple[str, ...]:
    fastest = max(stock.trace.orders[0].levels(), default=0)
    if not (stock.fits and stock.requirement.is_tight and fastest > (stock.limit or 0)):
        return ()
    return (
        f"cuDNN's fastest convolutions would take the peak to {format_size(fastest)}. "
        "It falls back on slower ones that fit.",
    )


def _order_caveat(stock: Outcome) -> tuple[str, ...]:
    peaks = [stock.requirement.peak, *(max(order.levels()) for order in stock.trace.orders[1:])]
    if max(peaks) <= _WIDE_SPREAD * min(peaks):
        return ()
    return (
        "TensorFlow's order of operations differs between runs, and moves the peak from "
        f"{format_size(min(peaks))} to {format_size(max(peaks))}. The plan allows for the worst.",
    )
