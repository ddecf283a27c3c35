"""Sizing, pricing and the largest batch, on a job that is a formula."""

from array import array
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit.plan.largest_batch import largest_batch
from snugfit.plan.planner import plan_job
from snugfit.pool.replay import survives
from snugfit.records.heap import Kind, Owner
from snugfit.records.job import JobTrace, Remedy
from snugfit.records.plan import Call
from snugfit.records.sizes import MIB
from snugfit.records.trace import Trace
from snugfit.sizing.requirement import Requirement
from snugfit.sizing.target import Target

LAYERS = 10


def remedy(name, changes_results=False, **more):
    return Remedy(name, f"{name} = True", changes_results, nullcontext, **more)


def job_trace(trace, batch=None, **more):
    calls = [(Call("training", "train.py:1", batch), len(trace.events))]
    allocator = Target().allocator("tensorflow")
    return JobTrace([trace], calls, "tensorflow", "a formula", allocator, **more)


@dataclass
class Formula:
    """Sizes are in MiB. Each remedy multiplies the state and the activations by its factors."""

    weights: int
    per_sample: int
    batch: int
    factors: dict
    stopped: str | None = None

    def batch_size(self):
        return self.batch

    def remedies(self):
        sizes = [size for size in range(1, self.batch) if self.batch % size == 0]
        accumulation = [remedy(f"micro {n}", setting="batch", micro_batch=n) for n in sizes]
        return [*self.factors, *accumulation]

    def with_batch(self, size):
        return remedy(f"batch {size}", True, setting="batch")

    def trace(self, remedies=()):
        factors = [self.factors[one] for one in remedies if one in self.factors]
        if None in factors:
            return None
        sizes = (int(one.name.split()[1]) for one in remedies if one.setting == "batch")
        batch = next(sizes, self.batch)
        state = self.weights * prod(one[0] for one in factors)
        activations = self.per_sample * batch * prod(one[1] for one in factors)
        blocks = [(Kind.WEIGHTS, state)] * LAYERS + [(Kind.ACTIVATIONS, activations)] * LAYERS
        trace = Trace(
            array("q", [int(size * MIB / LAYERS) for _, size in blocks]),
            array("q", [*range(2 * LAYERS), *(~n for n in range(LAYERS, 2 * LAYERS))]),
            [Owner(kind, f"layer {n % LAYERS}") for n, (kind, _) in enumerate(blocks)],
        )
        return job_trace(trace, batch, stopped=self.stopped)


def plan(job, memory):
    return plan_job(job, Target(memory=memory * MIB))


def changes(answer):
    return [(one.change, one.fits) for one in answer.what_ifs]


def test_the_parts_of_an_answer_agree():
    answer = plan(Formula(100, 10, 64, {}), 500)
    assert (answer.fits, answer.diagnosis.cause) == (False, "activations")
    assert answer.peak_bytes == pytest.approx(740 * MIB) == sum(answer.by_kind.values())
    assert answer.range_bytes[0] <= answer.required_bytes <= 1.05 * answer.peak_bytes
    assert changes(answer) == [("micro 32", True)]
    assert 35 <= answer.max_batch_size < 40
    again = plan(Formula(100, 10, answer.max_batch_size, {}), 500)
    assert (again.fits, again.borderline) == (True, False)


def test_exact_remedies_come_first_and_useless_ones_are_left_out():
    factors = {
        remedy("lossy", True): (1, 0.1),
        remedy("exact"): (1, 0.5),
        remedy("short"): (1, 0.8),
        remedy("tiny"): (1, 0.99),
        remedy("impossible"): None,
    }
    answer = plan(Formula(100, 640, 1, factors), 500)
    assert changes(answer) == [("exact", True), ("lossy", True), ("short", False)]
    assert [one.changes_results for one in answer.what_ifs] == [False, True, False]


def test_the_cheapest_combination_is_given_where_no_single_change_fits():
    factors = {
        remedy("lossy", True): (0.5, 1),
        remedy("slow", slowdown=0.3): (1, 0.25),
        remedy("free"): (0.6, 1),
    }
    answer = plan(Formula(400, 400, 1, factors), 400)
    assert changes(answer)[0] == ("free + slow", True)
    assert answer.what_ifs[0].code == "free = True\nslow = True"


def test_two_changes_to_one_setting_are_not_combined():
    factors = {remedy(name, setting="optimizer"): (0.6, 1) for name in ("one", "other")}
    answer = plan(Formula(1000, 1, 1, factors), 400)
    assert not any(one.fits for one in answer.what_ifs)


def test_where_no_batch_fits_the_state_is_blamed_and_no_single_layer():
    answer = plan(Formula(1000, 10, 8, {}), 500)
    assert (answer.max_batch_size, answer.diagnosis.cause) == (0, "model-state")
    assert "1000.00 MiB" in answer.diagnosis.summary
    assert not answer.diagnosis.fixes


@pytest.mark.parametrize(("memory", "fits"), [(1000, None), (100, False)])
def test_a_job_that_was_cut_short_can_only_be_known_not_to_fit(memory, fits):
    answer = plan(Formula(100, 10, 8, {}, stopped="at a limit"), memory)
    assert (answer.fits, answer.is_inconclusive) == (fits, fits is None)


@given(st.integers(0, 10**6), st.integers(1, 10**4), st.integers(1, 512), st.integers(1, 10**7))
def test_the_largest_batch_fits_and_takes_few_traces(fixed, slope, batch, limit):
    asked = []

    def needs(size):
        asked.append(size)
        return fixed + slope * size

    found = largest_batch(needs, batch, slope / 2, limit)
    truth = max(0, (limit - fixed) // slope)
    assert 0.99 * truth - 1 < found <= truth
    assert len(asked) <= 6


@given(st.lists(st.tuples(st.integers(1, 64 * MIB), st.booleans()), min_size=1, max_size=40))
def test_a_job_runs_in_the_pool_that_it_is_said_to_need(requests):
    events, live = [], []
    for block, (_, frees_oldest) in enumerate(requests):
        events += [~live.pop(0)] if frees_oldest and live else []
        events.append(block)
        live.append(block)
    trace = Trace(array("q", [size for size, _ in requests]), array("q", events))
    requirement = Requirement(job := job_trace(trace))
    required = requirement.required()
    assert required >= requirement.peak
    assert survives(trace, required, job.allocator)
    assert requirement.required(required) <= required
