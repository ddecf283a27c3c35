"""The libraries that write files from compiled code, where the guard would not see it."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from snugfit.plan.guard import Guard
from snugfit.plan.script import when_imported


def cover(guard: Guard) -> None:
    when_imported("tensorflow", lambda: _tensorflow(guard))
    when_imported("h5py", lambda: _opened_by_mode(guard, import_module("h5py").File))
    for module, name in (("torch", "save"), ("safetensors.torch", "save_file"), ("cv2", "imwrite")):
        when_imported(module, lambda m=module, n=name: _stop_at(guard, import_module(m), n))  # type: ignore[misc]


def _tensorflow(guard: Guard) -> None:
    tf = import_module("tensorflow")
    _opened_by_mode(guard, tf.io.gfile.GFile)
    for name in ("remove", "rmtree"):
        setattr(tf.io.gfile, name, guard.pretend_to_delete(getattr(tf.io.gfile, name)))
    for owner, name in (
        (tf.saved_model, "save"),
        (tf.train.Checkpoint, "save"),
        (tf.train.Checkpoint, "write"),
        (tf.train.CheckpointManager, "save"),
        (tf.io, "write_file"),
    ):
        _stop_at(guard, owner, name)
    tf.summary.create_file_writer = lambda *args, **kwargs: tf.summary.create_noop_writer()
    create = tf.io.TFRecordWriter.__init__
    tf.io.TFRecordWriter.__init__ = lambda self, path, *args, **kwargs: create(
        self, guard.path_to_write(path), *args, **kwargs
    )


def _opened_by_mode(guard: Guard, file_class: Any) -> None:
    create = file_class.__init__

    @wraps(create)
    def create_elsewhere(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if set(mode) & set("wax+"):
            name = guard.path_to_write(name, keeps_content="w" not in mode)
        create(file, name, mode, *args, **kwargs)

    file_class.__init__ = create_elsewhere


def _stop_at(guard: Guard, owner: Any, name: str) -> None:
    save: Callable[..., Any] = getattr(owner, name)
    stop = guard.stopper(f"{owner.__name__.rpartition('_api.v2.')[2]}.{name}")
    setattr(
        owner,
        name,
        wraps(save)(
            lambda *args, **kwargs: (stop if guard.has_stand_ins else save)(*args, **kwargs)
        ),
    )
