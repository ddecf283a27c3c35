"""Tells a Recording of a TensorFlow script's variables and steps, on the simulated GPU."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from snugfit.frameworks.loops.rewrite import route_through
from snugfit.frameworks.script import users_line
from snugfit.frameworks.session import Session
from snugfit.frameworks.tensorflow import batches, profiled
from snugfit.frameworks.tensorflow.pool_settings import PoolSettings
from snugfit.frameworks.wrapping import wrap
from snugfit.frameworks.xla import buffers, job
from snugfit.frameworks.xla.recording import Recording
from snugfit.records.errors import SnugfitError
from snugfit.records.heap import Kind, Owner
from snugfit.simulator import inside

_TRAINING = "training step"
_SEVERAL_WORKERS = (
    "A job of several TensorFlow workers can't be planned as a whole. "
    "Plan one worker: leave TF_CONFIG unset, and give it its share of the batch."
)


def follow(session: Session) -> Recording:
    buffers.start_dumping()
    settings = PoolSettings(session.target, bool(session.remedies))
    recording = Recording(session, settings.pool)
    follower = _Follower(recording, settings)
    wrap(profiled.Context, profiled.GPU_OPTIONS, lambda options, self: settings.lift(options(self)))
    wrap(profiled.Context, "ensure_initialized", follower.start_context)
    wrap(profiled.BaseSession, "__init__", follower.start_session)
    wrap(profiled.BaseSession, "run", follower.run_session)
    wrap(profiled.SessionCallable, "__call__", follower.run_callable)
    wrap(profiled.ResourceVariable, "__init__", follower.make_variable)
    wrap(profiled.UninitializedVariable, "__init__", follower.make_variable)
    wrap(profiled.Function, "__call__", follower.call_function)
    wrap(profiled.OwnedIterator, "__next__", follower.take_batch)
    wrap(tf.data.Dataset, "__iter__", follower.iterate)
    wrap(tf.GradientTape, "__enter__", follower.enter_tape)
    wrap(tf.GradientTape, "__exit__", follower.leave_tape)
    wrap(tf.GradientTape, "gradient", follower.differentiate)
    wrap(tf.distribute.MirroredStrategy, "__init__", partial(_mirror, session))
    wrap(tf.distribute.MultiWorkerMirroredStrategy, "__init__", partial(_join_workers, session))
    tf.debugging.disable_traceback_filtering()  # It slows tracing.
    profiled.leave_out_stack_traces()
    if "torch" not in sys.modules:
        route_through(recording.cutter)
    job.offer(recording, "tensorflow", f"TensorFlow {tf.__version__}")
    return recording


class _Follower:
    """Each method takes the function that it stands around, and then that one's arguments."""

    def __init__(self, recording: Recording, settings: PoolSettings) -> None:
        self.recording, self.settings = recording, settings
        self._batch_size: int | None = None  # Of what a data set last gave.
        self._eager_tapes: set[int] = set()
        self._declared: list[tuple[Callable[[], Any], Kind]] = []  # Weak references.

    def start_context(self, start: Callable[..., None], context: Any) -> None:
        if self.settings.is_fixed:
            start(context)
        else:
            self._open_card(partial(start, context))

    def start_session(
        self,
        start: Callable[..., None],
        session: Any,
        target: str = "",
        graph: Any = None,
        config: Any = None,
    ) -> None:
        if config is not None:
            config = type(config).FromString(config.SerializeToString())
            self.settings.lift(config.gpu_options)
        self._open_card(partial(start, session, target, graph, config))

    def run_session(
        self,
        run: Callable[..., Any],
        session: Any,
        fetches: Any,
        feed_dict: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with self._session_step(list((feed_dict or {}).values())):
            return run(session, fetches, feed_dict, *args, **kwargs)

    def run_callable(self, run: Callable[..., Any], step: Any, *feeds: Any, **kwargs: Any) -> Any:
        with self._session_step(feeds):
            return run(step, *feeds, **kwargs)

    def make_variable(
        self, make: Callable[..., None], variable: Any, *args: Any, **kwargs: Any
    ) -> None:
        """One that is made in a graph gets its memory when that is first run."""
        make(variable, *args, **kwargs)
        is_declared = isinstance(variable, profiled.UninitializedVariable)
        if is_declared or not tf.compat.v1.executing_eagerly_outside_functions():
            self._declared.append((weakref.ref(variable), _kind_being_made()))
        else:
            self._note_variable(variable, _kind_being_made())

    def call_function(
        self, call: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        inner = function.python_function
        is_tensorflows = (getattr(inner, "__module__", "") or "").startswith("tensorflow.")
        if is_tensorflows or not tf.executing_eagerly():
            return call(function, *args, **kwargs)
        inputs = [one for one in _leaves((args, kwargs)) if not isinstance(one, tf.Variable)]
        with self.recording.step(getattr(inner, "__name__", "tf.function"), inputs):
            self.recording.note_inputs((), self._batch_size)
            results = call(function, *args, **kwargs)
            self._note_declared()
            return results

    def take_batch(self, take: Callable[..., Any], iterator: Any) -> Any:
        batch = take(iterator)
        shapes = (one.shape for one in _leaves(batch) if isinstance(one, tf.Tensor))
        self._batch_size = next((shape[0] for shape in shapes if shape.rank), None)
        return batch

    def iterate(self, iterate: Callable[..., Any], dataset: Any) -> Any:
        is_for_a_model = self.recording.variables and not self.recording.is_busy
        is_own_loop = is_for_a_model and tf.executing_eagerly()
        return iterate(batches.largest_first(dataset, iterate) if is_own_loop else dataset)

    def enter_tape(self, enter: Callable[..., Any], tape: Any) -> Any:
        if tf.executing_eagerly():
            self._eager_tapes.add(id(tape))
            self.recording.begin_step(_TRAINING)
        return enter(tape)

    def leave_tape(self, leave: Callable[..., Any], tape: Any, *error: Any) -> Any:
        if id(tape) in self._eager_tapes:
            self._eager_tapes.remove(id(tape))
            self.recording.note_inputs((), self._batch_size)
            self.recording.end_step()
        return leave(tape, *error)

    def differentiate(self, gradient: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recording = self.recording
        if recording.is_busy or not (tf.executing_eagerly() and recording.steps):
            return gradient(*args, **kwargs)
        forward = recording.steps[-1].call
        with recording.step(
            _TRAINING, place=forward.place if forward.name == _TRAINING else users_line()
        ):
            recording.note_inputs((), forward.batch_size)
            return gradient(*args, **kwargs)

    def _session_step(self, feeds: Sequence[Any]) -> Any:
        if feeds:  # Runs with none may come before the initializers'.
            self._note_declared()
        return self.recording.step("Session.run", feeds)

    def _note_declared(self) -> None:
        while self._declared:
            reference, kind = self._declared.pop()
            if (variable := reference()) is not None:
                self._note_variable(variable, kind)

    def _note_variable(self, variable: Any, kind: Kind) -> None:
        path = variable.name.rpartition(":")[0]
        if "CPU" not in variable.device and (count := variable.shape.num_elements()):
            self.recording.take_over()
            if "/replica_" not in path:
                owner = Owner(kind, path, tuple(variable.shape), variable.dtype.name)
                self.recording.note_variable(variable, owner, count * variable.dtype.size)

    def _open_card(self, open_it: Callable[[], None]) -> None:
        if not self.settings.is_fixed:
            inside.report_free(self.settings.memory)
            buffers.start_dumping()  # The script may have replaced XLA_FLAGS.
            self.recording.profiler = self.recording.profiler or profiled.Profiler()
        open_it()
        self.settings.is_fixed = True


def _mirror(
    session: Session,
    make: Callable[..., None],
    strategy: Any,
    devices: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """A script that names its cards gets a machine with that many."""
    named = [tf.DeviceSpec.from_string(one) for one in devices or () if isinstance(one, str)]
    needed = 1 + max(
        (one.device_index or 0 for one in named if one.device_type == "GPU"), default=0
    )
    if needed > max(session.cards, len(tf.config.list_logical_devices("GPU"))):
        session.restart(cards=needed)
    make(strategy, devices, *args, **kwargs)


def _join_workers(session: Session, make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It would wait for the others without end."""
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
    if sum(map(cluster.num_tasks, cluster.jobs)) > 1:
        session.fail(SnugfitError(_SEVERAL_WORKERS))
    make(*args, **kwargs)


def _leaves(nest: Any) -> list[Any]:
    """A value that is shared among replicas stands for its first replica's."""
    leaves = tf.nest.flatten(nest)
    return [
        one.values[0] if isinstance(one, tf.distribute.DistributedValues) else one for one in leaves
    ]


def _kind_being_made() -> Kind:
    """By whether a layer or an optimizer is the nearer on the stack."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        if "optimizer" in module or "slot_creator" in module:
            return Kind.OPTIMIZER
        if frame.f_code.co_name == "build" and "layers" in module:
            break
    return Kind.WEIGHTS
