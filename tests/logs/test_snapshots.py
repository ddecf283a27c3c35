import os
import pickle

import pytest

import snugfit
from tests.samples import MIB

BASE = 1 << 35


def frames(file, function):
    return [{"filename": file, "line": 9, "name": function}]


def event(action, offset, size, stack=()):
    return {"action": action, "addr": BASE + offset, "size": size, "stream": 0, "frames": stack}


def snapshot():
    """Weights from before the history, an activation, a refusal, and a free after it."""
    blocks = [
        {"size": 4 * MIB, "requested_size": 4 * MIB, "state": "active_allocated", "frames": []},
        {"size": 16 * MIB, "requested_size": 0, "state": "inactive", "frames": []},
    ]
    segment = {"address": BASE, "total_size": 20 * MIB, "stream": 0, "segment_type": "large"}
    forward = frames("net.py", "forward")
    events = [
        event("alloc", 4 * MIB, 14 * MIB, forward),
        {"action": "oom", "size": 9 * MIB, "device_free": MIB, "stream": 0, "frames": forward},
        event("free_requested", 4 * MIB, 14 * MIB),
        event("free_completed", 4 * MIB, 14 * MIB),
    ]
    return pickle.dumps({"segments": [segment | {"blocks": blocks}], "device_traces": [events]})


def test_a_snapshot_is_diagnosed_as_it_stood_at_the_refusal():
    diagnosis = snugfit.explain(snapshot())
    assert (diagnosis.cause, diagnosis.failed, diagnosis.layer) == ("activations", True, "net.py:9")
    assert (diagnosis.pool.in_use_bytes, diagnosis.pool.largest_free_bytes) == (18 * MIB, 2 * MIB)
    assert diagnosis.timeline.series["in use"] == (18 * MIB, 4 * MIB)


def test_a_snapshot_replays_from_its_first_state(tmp_path):
    (tmp_path / "s.pickle").write_bytes(snapshot())
    replay = snugfit.replay(snugfit.read_trace(tmp_path / "s.pickle"), "1GiB")
    assert replay.offsets == [BASE, BASE + 4 * MIB]


def test_a_pickle_is_never_executed(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    with pytest.raises(snugfit.SnugfitError, match="would run code"):
        snugfit.explain(pickle.dumps({"segments": Trap()}))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "content", [snapshot()[:-40], pickle.dumps({"segments": 3}), pickle.dumps(7)]
)
def test_other_pickles_get_a_plain_message(content):
    with pytest.raises(snugfit.SnugfitError, match="not a whole PyTorch memory snapshot"):
        snugfit.explain(content)
