"""Loops are cut short, and yet the peak is that of a whole run. No framework takes part."""

import random
from textwrap import dedent, indent

import pytest

from snugfit.frameworks.allocations import Allocations
from snugfit.frameworks.loops.cutting import Cutter
from snugfit.frameworks.loops.rewrite import Hooks, compile_with_hooks, route_through
from snugfit.records.heap import Kind, Owner

KIB = 1024


class Framework:
    """The least that a script needs of one: tensors that free themselves, and a model to run."""

    news = last_model = 0
    is_busy = awaits_step = False

    def __init__(self):
        self.work, self.log = 0, Allocations()
        self.cutter = Cutter(self)

    @property
    def cost(self):
        return 100 * len(self.log.events)

    def tensor(self, size):
        return Tensor(self.log, size)

    def model(self, size=KIB):
        self.work += 1
        return self.tensor(size)

    def sized_step(self, size):
        self.cutter.note_input("step", size)
        return self.model(size)


class Tensor:
    def __init__(self, log, size):
        self.log, self.block = log, log.allocate(size, Owner(Kind.ACTIVATIONS, ""), "train.py:1")

    def __del__(self):
        self.log.free(self.block)


class Run:
    def __init__(self, script, cut=True):
        framework = Framework()
        self.cutter = framework.cutter
        route_through(self.cutter if cut else Hooks())
        self.names = {"model": framework.model, "tensor": framework.tensor, "seen": framework}
        try:
            exec(compile_with_hooks(dedent(script), "train.py"), self.names)
        finally:
            route_through(Hooks())
        self.growth = self.cutter.finish()
        self.steps, self.peak = framework.work, max(framework.log.trace().levels())


@pytest.mark.parametrize(
    "loop",
    [
        "for step in range(5000):",
        "for step in range(1, 5001):",
        "for step, _ in enumerate([0] * 5000, start=1):",
        "step = 0\nfor _ in range(5000):\n    step += 1",
        "step = 0\nfor epoch in range(50):\n  for _ in range(100):\n    step = step + 1",
        "step = 0\nwhile step < 5000:\n    step += 1",
        "step = 0\nwhile True:\n    step += 1\n    if step > 5000: break",
    ],
)
@pytest.mark.parametrize(
    "condition",
    [
        "step == 1234",
        "step > 4000",
        "step % 500 == 0 and step > 0",
        "(step + 1) % 777 == 0",
        "step and not step % 300",
        "step in (2500, 9999)",
        "step == 10**6",
    ],
)
def test_a_late_phase_is_reached_if_a_whole_run_reaches_it(loop, condition):
    script = f"{loop}\n    model()\n    if {condition}:\n        model(2**20)"
    cut, whole = Run(script), Run(script, cut=False)
    assert (cut.peak, cut.cutter.stopped) == (whole.peak, None)
    assert cut.steps < whole.steps / 10


@pytest.mark.parametrize("seed", range(40))
def test_random_schedules_reach_the_same_peak(seed):
    draw = random.Random(seed)
    epochs, steps = draw.randint(3, 60), draw.randint(20, 400)
    script = f"""
        total = 0
        for epoch in range({epochs}):
            for step in range({steps}):
                model()
                total += 1
                if total % {draw.randint(2, 2 * steps)} == 0:
                    model({draw.randint(2, 99) * KIB})
                if epoch >= {draw.randint(1, 70)}:
                    model({draw.randint(2, 99) * KIB})
            if (epoch + 1) % {draw.randint(1, 20)} == 0:
                for _ in range({draw.randint(1, 100)}):
                    model({draw.randint(2, 99) * KIB})
    """
    assert Run(script).peak == Run(script, cut=False).peak


@pytest.mark.parametrize(
    "script",
    [
        "kept = []\nfor step in range(9000):\n    kept.append(model())",
        "kept = [model() for step in range(9000)]",
        "for step in range(1, 9000):\n    cache = model(step * 1024)",
        "n = 0\nfor _ in range(9000):\n    n += 1\n    cache = model(n * 1024)",
        "size = [0]\nfor _ in range(9000):\n    size.append(0)\n    cache = model(len(size) * 512)",
        "kept = []\nfor _ in range(9000):\n    kept += [model()]\nall = tensor(len(kept) * 1024)",
        "kept = []\nfor epoch in range(90):\n    for _ in range(100):\n        kept += [model()]",
    ],
)
def test_growth_is_carried_on_to_the_end_of_the_loop(script):
    cut, whole = Run(script), Run(script, cut=False)
    assert cut.peak == pytest.approx(whole.peak, rel=0.02)
    assert cut.steps < whole.steps / 10
    assert "grow" in cut.growth.sentence


def test_what_each_epoch_lets_go_of_is_no_growth_across_epochs():
    script = """
        for epoch in range(1000):
            kept = []
            for _ in range(2000):
                kept.append(model())
    """
    assert Run(script).peak == pytest.approx(2000 * KIB, rel=0.01)


def test_a_loop_with_no_end_in_sight_is_said_to_be_stopped():
    run = Run("import itertools\nfor _ in itertools.count():\n    model()")
    assert "train.py:2" in run.cutter.stopped


def test_early_stopping_does_not_hide_a_later_phase():
    script = """
        bad, best = 0, 1.0
        for epoch in range(100):
            model()
            if 2.0 < best:
                bad = 0
            else:
                bad += 1
            if bad >= 3:
                break
            if epoch == 50:
                model(2**20)
    """
    assert Run(script).peak == 2**20


def test_loops_that_run_no_model_or_go_through_settings_are_left_alone():
    script = """
        total = sum(n for n in range(10**4))
        for size in (1, 2, 3, 4, 5, 6, 900, 8, 9, 10, 11, 12, 13, 14, 15, 16):
            model(size * 1024)
    """
    run = Run(script)
    assert (run.names["total"], run.steps, run.peak) == (sum(range(10**4)), 16, 900 * KIB)


@pytest.mark.parametrize(("period", "least"), [(1, 1000), (4, 32), (7, 333), (10, 5000)])
def test_training_that_waits_for_a_replay_buffer_is_reached(period, least):
    run = Run(f"""
        buffer = []
        for frame in range(1, 100_000):
            model()
            buffer.append(frame)
            if frame % {period} == 0 and len(buffer) > {least}:
                model(10**6)
    """)
    assert (run.peak, run.steps < 50) == (10**6, True)


@pytest.mark.parametrize("seed", range(5))
def test_episodes_of_any_length_fill_a_replay_buffer_to_within_the_stated_error(seed):
    script = f"""
        import collections, random
        chance, buffer = random.Random({seed}), collections.deque()
        for episode in range(5000):
            done = False
            while not done:
                buffer.append(model())
                done = chance.random() < 0.05
                if len(buffer) >= 5000:
                    batch = chance.sample(buffer, 32)
                    model(2 * 10**8)
    """
    run = Run(script)
    assert run.steps < 2000
    assert run.peak == pytest.approx(2 * 10**8 + 5000 * 20 * KIB, abs=run.growth.error)
    assert run.growth.error < 0.8 * 5000 * 20 * KIB


@pytest.mark.parametrize("period", [2, 3, 4, 5, 8, 64])
@pytest.mark.parametrize(
    "loop",
    [
        "for step in range(1, 3 * period + 1):",
        "for step in range(1, 1000):",
        "for step in range(1000):",
        "for epoch in range(9):\n  for step in range(1, 10 * period + 1):",
        "step = 0\nfor _ in range(1000):\n    step += 1",
    ],
)
def test_gradients_accumulate_beside_the_state_that_the_first_update_makes(loop, period):
    body = """
        model(10**6)
        gradients, seen.awaits_step = gradients or tensor(10**5), not state
        if step % period == 0:
            seen.news += not state
            gradients, state, seen.awaits_step = None, state or tensor(10**4), False
    """
    start = f"period, gradients, state = {period}, None, None\n"
    run = Run(start + loop + indent(dedent(body), "    "))
    assert (run.peak, run.steps < 40) == (10**6 + 10**5 + 10**4, True)


@pytest.mark.parametrize(
    ("steps", "size", "is_sure"),
    [
        (300, "KIB * (1 + min(step, 300 - step) // 10)", False),
        (300, "chance.randint(KIB, 99 * KIB)", True),
        (10**4, "KIB * chance.randint(1, 9)", True),
        (10**4, "chance.randint(KIB, 99 * KIB)", False),
    ],
)
def test_steps_that_differ_in_size_are_all_run_or_else_sampled(steps, size, is_sure):
    script = f"""
        import random
        chance, KIB = random.Random(0), 1024
        for step in range({steps}):
            kept = seen.sized_step({size})
    """
    cut, whole = Run(script), Run(script, cut=False)
    assert (cut.growth, cut.steps < 600) == (None, True)
    assert cut.peak == pytest.approx(whole.peak, rel=0.03 if is_sure else 0.1)
    assert list(cut.cutter.sampling.unsure) == ([] if is_sure else ["train.py:4"])


def test_lists_and_counters_end_up_as_long_as_in_a_whole_run():
    script = """
        history, seen = {"loss": []}, 0
        for epoch in range(300):
            predictions = []
            for step in range(700):
                model()
                predictions.extend([0] * 8)
                seen += 8
            history["loss"].append(len(predictions))
        sizes = [bool(model()) for _ in range(5000)]
    """
    run = Run(script)
    assert (run.names["history"], run.names["seen"]) == ({"loss": [5600] * 300}, 300 * 5600)
    assert (len(run.names["sizes"]), run.steps < 200) == (5000, True)


def test_what_is_kept_now_and_then_piles_up_too():
    script = """
        samples, done = [], 0
        for epoch in range(100):
            for step in range(780):
                model()
                if done % 500 == 0:
                    samples.append(model(2**20))
                done += 1
    """
    assert Run(script).peak == pytest.approx(Run(script, cut=False).peak, rel=0.03)


def test_other_counters_that_a_branch_resets_keep_counting():
    script = """
        model()
        if True:
            total = 0
            for size in (3, 4):
                total += size
        waited = updates = 0
        for step in range(8):
            if waited == 3:
                waited, updates = 0, updates + 1
            else:
                waited += 1
    """
    run = Run(script)
    assert (run.names["total"], run.names["updates"]) == (7, 2)


def test_what_is_replaced_now_and_then_does_not_pile_up():
    script = """
        weight, slot = tensor(2**20), None
        for step in range(1, 10**5):
            model()
            if step % 50 == 0:
                slot = slot or tensor(2**20)
                weight = tensor(2**20)
    """
    assert Run(script).peak == 3 * 2**20
