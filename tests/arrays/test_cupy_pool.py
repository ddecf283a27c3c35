"""`cuda.ones` fails any test in which a block reaches a stream while another is at work on it."""

import random
import threading
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from tests.arrays import stand_ins
from tests.samples import MIB


def test_one_stream_gets_tensorflows_places_and_never_waits(cuda):
    rng, kept, addresses = random.Random(0), {}, []
    with cuda.using(cuda.stream(4096)), snugfit.cupy_pool("64MiB", record=True) as pool:
        for _ in range(300):
            kept[rng.randrange(9)] = pointer = cuda.ones(rng.randrange(1, MIB))
            addresses.append(pointer.ptr)
        assert cuda.driver.waits == 0
    assert snugfit.replay(pool.trace(), "64MiB").offsets == [a - addresses[0] for a in addresses]
    assert {address % 512 for address in addresses} == {0}


def test_both_handles_of_the_default_stream_are_one_stream(cuda):
    with snugfit.cupy_pool(MIB):
        address = cuda.ones(1000).ptr
        with cuda.using(cuda.legacy):
            assert (cuda.ones(1000).ptr, cuda.driver.waits) == (address, 0)


def test_steady_work_on_two_streams_waits_once_and_reuses_each_streams_blocks(cuda):
    seen = {cuda.null: set(), cuda.stream(4096): set()}
    with snugfit.cupy_pool("64MiB"):
        cuda.ones(MIB)
        for _ in range(50):
            for stream in reversed(seen):
                with cuda.using(stream):
                    seen[stream].add(cuda.ones(MIB).ptr)
        assert cuda.driver.waits == 1
    assert sorted(map(len, seen.values())) == [1, 1]


def test_held_blocks_are_waited_for_before_a_refusal(cuda):
    with snugfit.cupy_pool("8MiB") as pool:
        cuda.ones(1)
        with cuda.using(cuda.stream(4096)):
            address = cuda.ones(MIB).ptr
        assert pool.held_bytes == MIB
        assert (cuda.ones(8 * MIB).ptr, pool.diagnosis) == (address, None)


def test_a_block_freed_under_another_stream_is_kept_from_both(cuda):
    with snugfit.cupy_pool("8MiB"):
        pointer = cuda.ones(MIB)
        address = pointer.ptr
        with cuda.using(cuda.stream(4096)):
            cuda.launch(pointer)
            del pointer
        assert cuda.ones(MIB).ptr != address


def test_each_threads_default_stream_is_its_own(cuda):
    def work():
        with cuda.using(cuda.per_thread):
            addresses.append(cuda.ones(1000).ptr)

    addresses = []
    with snugfit.cupy_pool(MIB):
        for _ in range(4):
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
    assert len(set(addresses[1:])) == 3


def test_short_lived_streams_are_told_apart_and_let_go(cuda):
    streams = weakref.WeakSet()
    with snugfit.cupy_pool("64MiB"):
        for _ in range(500):
            with cuda.using(stream := cuda.stream(4096)):  # The driver reuses handles.
                streams.add(stream)
                cuda.ones(1000)
        assert len(streams) < 100


def test_a_wait_that_fails_loses_no_block(cuda):
    with snugfit.cupy_pool("8MiB") as pool:
        cuda.ones(MIB)
        with cuda.using(cuda.stream(4096)):
            cuda.ones(MIB)
        cuda.driver.fault = cuda.driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
        with pytest.raises(snugfit.SnugfitError):
            cuda.ones(8 * MIB)
        cuda.driver.fault = None
        assert cuda.ones(8 * MIB).mem.size == pool.limit


STEPS = st.tuples(
    st.integers(0, 3), st.integers(0, 7), st.sampled_from([0, 0, 512, 40_000, 300_000, 900_000])
)


@settings(max_examples=50)
@given(st.booleans(), st.lists(STEPS, min_size=40))
def test_no_order_of_work_lets_two_streams_meet_or_leaks(growth, steps):
    with stand_ins.installed() as cuda:
        streams, kept = [cuda.null, cuda.per_thread, cuda.stream(4096), cuda.stream(8192)], {}
        with snugfit.cupy_pool("3MiB", growth) as pool:
            for stream, name, size in steps:
                with cuda.using(streams[stream]):
                    if name in kept:
                        cuda.launch(kept.pop(name))
                    try:
                        if size:
                            kept[name] = cuda.ones(size)
                    except cuda.memory.OutOfMemoryError:
                        assert pool.stats.in_use_bytes == sum(p.mem.size for p in kept.values())
        kept.clear()
        assert (pool.stats.in_use_bytes, cuda.driver.granted) == (0, {})


def test_graph_capture_other_devices_and_empty_arrays_keep_cupys_allocator(cuda):
    with snugfit.cupy_pool(MIB, device=1) as pool:
        malloc = cuda.get_allocator()
        assert malloc(1000) == "CuPy's own"
        cuda.device = 1
        assert malloc(0) == "CuPy's own"
        with cuda.using(cuda.stream(4096)):
            assert malloc(1000).mem.device_id == 1
            cuda.capturing.add(4096)
            assert malloc(1000) == "CuPy's own"
    assert pool.stats.allocations == 1


def test_pools_nest_and_may_end_out_of_order(cuda):
    own = cuda.get_allocator()
    with snugfit.cupy_pool(MIB) as outer:
        with snugfit.cupy_pool(8 * MIB):
            cuda.ones(4 * MIB)
        cuda.ones(1)
    assert (cuda.get_allocator(), outer.stats.allocations) == (own, 1)
    with pytest.raises(snugfit.SnugfitError, match="has been used"):
        outer.__enter__()

    one, other = snugfit.cupy_pool(MIB).__enter__(), snugfit.cupy_pool(MIB).__enter__()
    one.__exit__(None, None, None)
    cuda.ones(1)
    other.__exit__(None, None, None)
    assert (cuda.get_allocator()(1), other.stats.allocations) == ("CuPy's own", 1)


def test_a_survivor_keeps_its_pool_and_its_region_until_it_dies(cuda):
    with snugfit.cupy_pool("64MiB", growth=True) as pool:
        survivor = cuda.ones(1000)
        cuda.ones(20 * MIB)
    pool = weakref.ref(pool)
    assert list(cuda.driver.granted) == [survivor.ptr]
    del survivor
    assert (cuda.driver.granted, pool()) == ({}, None)


def test_a_machine_with_no_driver_gets_a_plain_message(cuda):
    def fail():
        raise RuntimeError("cudaErrorInsufficientDriver")

    cuda.runtime.getDevice = fail
    with pytest.raises(snugfit.SnugfitError, match=r"InsufficientDriver.*snugfit doctor"):
        snugfit.cupy_pool(MIB)
