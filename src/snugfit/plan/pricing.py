"""What each remedy would save, found by tracing the whole job with it."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from snugfit.plan.outcome import Outcome
from snugfit.records.job import Job, Remedy
from snugfit.records.plan import WhatIf

_LEAST_SAVING = 0.05  # Of the pool. Less is not worth an edit, unless it makes the job fit.
_LEAST_IN_A_COMBINATION = 0.01
_LEAST_COST_OF_FIT = 0.01  # Of a step's time, so that an edit which costs nothing comes first.
_MOST_AT_ONCE = 4


@dataclass
class Pricing:
    job: Job
    stock: Outcome
    say: Callable[[str], None]

    def outcome(self, *remedies: Remedy) -> Outcome | None:
        """None where the job does not allow them, or fails under them."""
        self.say(f"Trying {describe(remedies)}")
        trace = self.job.trace(remedies)
        if trace is None or (trace.stopped and not self.stock.trace.stopped):
            return None
        return Outcome(trace, self.stock.target, remedies)

    def what_ifs(
        self, find_largest_batch: Callable[[], int | None]
    ) -> tuple[list[Outcome], int | None]:
        """Those worth showing, best first, and the largest batch, which is found meanwhile."""
        offered = self.job.remedies()
        is_short = self.stock.fits is False
        singles = [
            one for one in offered if not one.micro_batch and (is_short or not one.is_automatic)
        ]
        micro_batches = sorted(
            (one for one in offered if one.micro_batch), key=lambda one: -(one.micro_batch or 0)
        )
        with ThreadPoolExecutor(min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)))) as threads:
            try:
                search = threads.submit(find_largest_batch)
                running = [threads.submit(self.outcome, remedy) for remedy in singles]
                # Half of a batch that fits is tried without waiting for the search.
                bound = None if self.stock.fits else search.result()
                smaller = threads.submit(self._smaller_batch, micro_batches, bound).result()
                most = search.result()
                priced = [one for one in (*(run.result() for run in running), smaller) if one]
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
        shown = [
            one
            for one in priced
            if self._saving(one) >= _LEAST_SAVING or (is_short and one.is_within_limit)
        ]
        if is_short and not any(
            one.is_within_limit for one in priced if not one.remedies[0].is_automatic
        ):
            shown += self._combination(priced, micro_batches)
        return sorted(shown, key=self._rank), most

    def as_record(self, outcome: Outcome, fit_command: str) -> WhatIf:
        fitted = outcome.trace.fitted
        return WhatIf(
            change=describe(outcome.remedies),
            code="\n".join(
                fit_command if one.is_automatic else one.code for one in outcome.remedies
            ),
            peak_bytes=outcome.peak,
            required_bytes=outcome.required,
            saves_bytes=self.stock.required - outcome.required,
            fits=outcome.fits,
            changes_results=outcome.changes_results,
            slowdown=fitted.slowdown if fitted else None,
            host_bytes=fitted.host_bytes if fitted else None,
        )

    def _saving(self, outcome: Outcome) -> float:
        return 1 - outcome.required / self.stock.required

    def _rank(self, outcome: Outcome) -> tuple[object, ...]:
        """Those that fit come first, the cheapest of them first. The rest go by their saving."""
        if self.stock.fits is False and outcome.is_within_limit:
            return 0, *_cost(outcome), outcome.required
        return 1, outcome.required

    def _smaller_batch(self, micro_batches: list[Remedy], most: int | None) -> Outcome | None:
        batch = self.job.batch_size()
        if not batch or batch == 1:
            return None
        size = batch // 2 if most is None or most >= batch else max(most, 1)
        outcome = None
        # Gradients stay alive between micro-batches, so the largest batch may be too large.
        for remedy in [one for one in micro_batches if (one.micro_batch or 0) <= size][:2]:
            outcome = self.outcome(remedy)
            if not outcome or outcome.fits is not False or not most:
                break
        if outcome and (outcome.fits is not False or not most):
            return outcome
        return self.outcome(self.job.with_batch(size))

    def _combination(self, priced: list[Outcome], micro_batches: list[Remedy]) -> list[Outcome]:
        """Adds remedies, cheapest first, until the job fits. Then drops those it can do without."""
        # One that saves nothing alone may still help, once the others have moved the peak.
        usable = [
            one
            for one in priced
            if self._saving(one) > -_LEAST_IN_A_COMBINATION and not one.remedies[0].is_automatic
        ]
        usable.sort(key=lambda one: (*_cost(one), one.required))
        if len(usable) < 2 or not self._all_together_fit(usable):
            return []
        best = self.stock
        for candidate in usable * 2:
            [remedy] = candidate.remedies
            if remedy in best.remedies or best.is_within_limit:
                continue
            if not best.remedies:
                trial: Outcome | None = candidate
            else:
                kept = [
                    one for one in best.remedies if not one.setting or one.setting != remedy.setting
                ]
                trial = self.outcome(*kept, remedy)
            if trial and trial.required < (1 - _LEAST_IN_A_COMBINATION) * best.required:
                best = trial
        if not best.is_within_limit:
            return [best] if len(best.remedies) > 1 else []
        for remedy in reversed(best.remedies[:-1]):
            if len(best.remedies) > 2:
                trial = self.outcome(*(one for one in best.remedies if one != remedy))
                best = trial if trial and trial.is_within_limit else best
        return [next(self._with_larger_micro_batch(best, micro_batches), best)]

    def _all_together_fit(self, usable: list[Outcome]) -> bool:
        """One trace that saves several, where nothing will do."""
        best_last = (one.remedies[0] for one in sorted(usable, key=self._saving))
        together = self.outcome(*{one.setting or one.name: one for one in best_last}.values())
        return together is None or together.is_within_limit

    def _with_larger_micro_batch(self, best: Outcome, offered: list[Remedy]) -> Iterator[Outcome]:
        """The smallest was added to the others, and larger ones are faster."""
        rest = [one for one in best.remedies if not one.micro_batch]
        fitting = []
        for remedy in reversed(offered[:-1]) if len(rest) < len(best.remedies) else ():
            trial = self.outcome(remedy, *rest)
            if not (trial and trial.is_within_limit):
                break
            fitting.append(trial)
        return reversed(fitting)


def describe(remedies: Sequence[Remedy]) -> str:
    return " + ".join(remedy.name for remedy in remedies)


def _cost(outcome: Outcome) -> tuple[int, float]:
    if fitted := outcome.trace.fitted:
        return fitted.changes_results, max(fitted.slowdown - 1, _LEAST_COST_OF_FIT)
    remedies = outcome.remedies
    return sum(one.changes_results for one in remedies), sum(one.slowdown for one in remedies)
