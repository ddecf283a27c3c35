"""Puts the fitter on one model, or on every model that a script trains."""

import functools
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import keras
import psutil

from snugfit.fit import lossy
from snugfit.fit.fitter import Settings, attach
from snugfit.plan.keras_jobs import private
from snugfit.plan.target import Device, Target, choose_target
from snugfit.records.errors import InputError
from snugfit.records.sizes import MIB

_CALLS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


def make_settings(
    memory: int | str | None,
    device: Device | None,
    allowed: Collection[str],
    say: Callable[[str], None],
) -> Settings:
    if unknown := set(allowed) - set(lossy.OPTIONS):
        raise InputError(
            f"There is no remedy {unknown.pop()!r}. Choose from {', '.join(lossy.OPTIONS)}."
        )
    target = choose_target(None, None, device)
    if device is None and target.card is None:
        target = Target("cpu")
    limits = [target.limit(keras.config.backend().replace("torch", "pytorch"))]
    limits += [choose_target(None, memory, "cpu").memory]
    if target.device == "cpu" and os.environ.get("TF_CPU_ALLOCATOR_USE_BFC", "").lower() in (
        "true",
        "1",
    ):
        limits.append(int(os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB", 65536)) * MIB)
    known = [limit for limit in limits if limit is not None]
    if not known and target.device == "gpu":
        raise InputError("No card's memory can be read here. Give --memory, or --device cpu.")
    return Settings(
        replace(target, memory=min(known or [psutil.virtual_memory().available])), say, allowed
    )


def keep_pool(settings: Settings) -> None:
    if keras.config.backend() == "tensorflow":
        from snugfit.fit.tensorflow_memory import PoolKeeper

        PoolKeeper(settings).install()


def fit_one(model: Any, settings: Settings) -> None:
    attach(model, settings)
    optimizer = private.updating_optimizer(model)
    if "leaner-optimizer" in settings.allowed and optimizer and not optimizer.built:
        lossy.swap_optimizer(model, settings.say)


def fit_all(settings: Settings) -> None:
    keep_pool(settings)

    def fitted(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(model: Any, *args: Any, **kwargs: Any) -> Any:
            if "make_train_function" not in vars(model):
                fit_one(model, settings)
            return method(model, *args, **kwargs)

        return call

    for name in _CALLS:
        setattr(keras.Model, name, fitted(getattr(keras.Model, name)))
