"""Seeded traces that stress one part of an allocator each."""

import random
from array import array

from snugfit import Trace


def churn(seed, events=400_000, live=2000, largest=1 << 24):
    """Sizes spread evenly over the powers of two, freed in random order."""
    rng = random.Random(seed)
    sizes, order, alive = array("q"), array("q"), []
    for _ in range(events):
        if rng.random() < len(alive) / (2 * live):
            place = rng.randrange(len(alive))
            alive[place], alive[-1] = alive[-1], alive[place]
            order.append(~alive.pop())
        else:
            alive.append(len(sizes))
            order.append(len(sizes))
            sizes.append(int(largest ** rng.random()))
    return Trace(sizes, order)


def holes(seed, count=100_000, shuffled=False, spread=1):
    """Makes `count` holes that can't merge, then fills them and frees them again, twice."""
    rng = random.Random(seed)
    sizes = array("q", (1024 + 256 * rng.randrange(spread) for _ in range(2 * count)))
    order = array("q", range(2 * count))
    victims = list(range(0, 2 * count, 2))
    for _ in range(3):
        if shuffled:
            rng.shuffle(victims)
        order.extend(~block for block in victims)
        refill = range(len(sizes), len(sizes) + count)
        sizes.extend([sizes[block] for block in victims])
        order.extend(refill)
        victims = list(refill)
    return Trace(sizes, order)


def stack(seed, depth=500, rounds=200):
    """Last in, first out, as activations are."""
    rng = random.Random(seed)
    layers = [rng.randrange(1, 1 << 22) for _ in range(depth)]
    order = array("q")
    for first in range(0, depth * rounds, depth):
        order.extend(range(first, first + depth))
        order.extend(~block for block in reversed(range(first, first + depth)))
    return Trace(array("q", layers * rounds), order)
