"""The scheduler, against a checker that carries out each schedule on symbolic values."""

import random

import pytest

from snugfit.sizing.schedule import Host, Kind, Operation, Step, schedule, smallest_budget

MB = 1 << 20


class Checker:
    """Fails where an operation would see a missing or stale value, and measures the peak."""

    def __init__(self, step, plan):
        self.step, self.plan, self.peak = step, plan, 0
        count = len(step.operations)
        made = {tensor for operation in step.operations for tensor in operation.makes}
        self.lasting = set(range(len(step.sizes))) - made
        self.end = dict.fromkeys(self.lasting, count)
        for index, operation in enumerate(step.operations):
            self.end |= dict.fromkeys({*operation.reads, *operation.makes} & made, index)
        self.end |= step.held_until
        self.truth = {tensor: hash(("start", tensor)) for tensor in self.lasting}
        written = {tensor for operation in step.operations for tensor in operation.writes}
        copied = plan.starts_on_host | (self.lasting - written)
        self.host = {tensor: self.truth[tensor] for tensor in copied}
        self.device = {one: self.truth[one] for one in self.lasting - plan.starts_on_host}
        self.dropped = {}

    def run(self):
        for index, operation in enumerate([*self.step.operations, Operation((), (), 0)]):
            for action in self.plan.before.get(index, ()):
                self.act(action)
                self.collect(index)
            assert all(self.device[tensor] == self.truth[tensor] for tensor in operation.reads)
            results = self.results(index, operation, self.device)
            self.device |= results
            self.truth |= results
            self.measure(operation.workspace)
            self.collect(index + 1)
        for tensor in self.lasting:
            assert (tensor in self.device) != (tensor in self.plan.starts_on_host)
            assert self.device.get(tensor, self.host.get(tensor)) == self.truth[tensor]
        return self.peak

    def results(self, index, operation, values):
        inputs = tuple(values[tensor] for tensor in operation.reads)
        return {one: hash((index, one, inputs)) for one in (*operation.makes, *operation.writes)}

    def act(self, action):
        tensor = action.tensor
        assert tensor not in self.step.fixed
        if action.kind is Kind.OFFLOAD:
            self.host[tensor] = self.device[tensor]
        elif action.kind is Kind.RELEASE:
            assert self.device.pop(tensor) == self.host[tensor]
        elif action.kind is Kind.FETCH:
            assert tensor not in self.device
            self.device[tensor] = self.host[tensor]
        elif action.kind is Kind.DROP:
            del self.device[tensor]
            self.dropped[tensor] = action.sources
        else:
            self.recompute(action)

    def recompute(self, action):
        values = {source: self.device[source] for source in self.dropped.pop(action.tensor)}
        sources, temporary = set(values), set()
        for place, index in enumerate(action.operations):
            operation = self.step.operations[index]
            assert operation.can_replay and sources.isdisjoint(operation.writes)
            results = self.results(index, operation, values)
            values |= {one: value for one, value in results.items() if one not in sources}
            temporary |= set(operation.makes)
            self.measure(operation.workspace + sum(self.step.sizes[one] for one in temporary))
            later = [self.step.operations[one].reads for one in action.operations[place + 1 :]]
            temporary &= {action.tensor}.union(*later)
        self.device[action.tensor] = values[action.tensor]

    def measure(self, extra):
        self.peak = max(self.peak, extra + sum(self.step.sizes[one] for one in self.device))

    def collect(self, now):
        now = min(now, len(self.step.operations))
        while True:
            held = set().union(*self.dropped.values())
            dead = [one for one in (*self.device, *self.dropped) if self.end[one] < now]
            if not (dead := set(dead) - held):
                return
            for tensor in dead:
                self.device.pop(tensor, None)
                self.dropped.pop(tensor, None)


def network(layers, weight=MB // 64, seconds=1e-3):
    """Residual blocks of a norm, a wide product, an activation and a narrow product, with SGD."""
    sizes, forward, backward, updates = [], [], [], []

    def new(size):
        sizes.append(size)
        return len(sizes) - 1

    def layer(reads, size, cost):
        forward.append(Operation(reads, (new(size),), cost * seconds))
        return len(sizes) - 1

    x = new(MB)
    for _ in range(layers):
        up, down = new(weight), new(weight)
        normed = layer((x,), MB, 0.05)
        wide = layer((normed, up), 4 * MB, 1)
        active = layer((wide,), 4 * MB, 0.1)
        narrow = layer((active, down), MB, 1)
        backward += [((x,), MB, 0.1), ((normed, up), MB, 2), ((wide,), 4 * MB, 0.2)]
        backward.append(((active, down), 4 * MB, 2))
        updates += [Operation((one,), (), 0.01 * seconds, False, (one,)) for one in (up, down)]
        x = layer((x, narrow), MB, 0.05)
    for saved, size, cost in reversed(backward):
        x = layer((x, *saved), size, cost)
    return Step(sizes, forward + updates)


def random_step(rng):
    sizes = [rng.randint(1, 50) * MB for _ in range(rng.randint(1, 5))]
    operations, held = [], {}
    count = rng.randint(1, 60)
    for index in range(count):
        known = range(len(sizes))
        reads = tuple({rng.choice(known[-3:]), *rng.choices(known, k=rng.randint(0, 2))})
        writes = reads[:1] if rng.random() < 0.15 else ()
        makes = tuple(range(len(sizes), len(sizes) + (0 if writes else rng.choice((1, 1, 2)))))
        sizes += [rng.randint(1, 50) * MB for _ in makes]
        held = {one: max(end, index) if one in reads else end for one, end in held.items()}
        held |= {one: rng.randint(index, count) for one in makes if rng.random() < 0.2}
        workspace = rng.choice((0, 0, 5 * MB))
        seconds = rng.random() / 100
        operations.append(Operation(reads, makes, seconds, rng.random() < 0.9, writes, workspace))
    return Step(sizes, operations, held, {one for one in range(len(sizes)) if rng.random() < 0.1})


@pytest.mark.parametrize("host", [None, Host(1e10), Host(1e9, 100 * MB)])
def test_random_steps_see_the_right_values_within_the_budget(host):
    for seed in range(100):
        rng = random.Random(seed)
        step = random_step(rng)
        least = smallest_budget(step, host)
        assert schedule(step, least, host), seed
        for budget in (least, int(least * rng.uniform(1, 2))):
            if plan := schedule(step, budget, host):
                assert Checker(step, plan).run() <= plan.peak_bytes <= budget, seed
                assert plan.seconds >= plan.stock_seconds * 0.999
                assert plan.host_bytes <= (host.capacity if host else 0)


def test_a_step_that_fits_is_left_alone():
    plan = schedule(network(4), 1000 * MB)
    assert (plan.before, plan.slowdown) == ({}, 1)
    assert Checker(network(4), plan).run() == plan.stock_peak_bytes


def test_cheap_operations_are_recomputed_first():
    step = network(24)
    plan = schedule(step, int(0.6 * schedule(step, 1 << 40).peak_bytes))
    assert plan.slowdown < 1.03


def test_recomputation_alone_shrinks_a_deep_network_tenfold_for_one_more_forward_pass():
    step = network(100)
    plan = schedule(step, schedule(step, 1 << 40).peak_bytes // 10)
    assert Checker(step, plan).run() <= plan.stock_peak_bytes // 10
    assert plan.slowdown < 1.34
    assert plan.offloaded_bytes == plan.fetched_bytes == 0


def test_copies_hide_behind_the_work_where_the_link_is_fast_enough():
    step = network(48)
    plan = schedule(step, 60 * MB, Host(5e9))
    assert Checker(step, plan).run() <= 60 * MB
    assert plan.slowdown < 1.05 < 1.15 < schedule(step, 60 * MB).slowdown


def test_weights_that_never_change_are_fetched_but_not_copied_out():
    sizes = [10 * MB] * 20 + [1] * 20
    reads = [(layer, 19 + layer) if layer else (0,) for layer in range(20)]
    step = Step(sizes, [Operation(one, (20 + index,), 2e-3) for index, one in enumerate(reads)])
    plan = schedule(step, 80 * MB, Host(1e10))
    assert Checker(step, plan).run() <= 80 * MB
    assert plan.offloaded_bytes == 0
    assert plan.fetched_bytes <= 200 * MB
    assert plan.slowdown < 1.1


def test_a_budget_under_one_operation_is_refused():
    assert schedule(network(4), 8 * MB, Host(1e10)) is None
    assert 12 * MB <= smallest_budget(network(4), Host(1e10)) < 13 * MB
