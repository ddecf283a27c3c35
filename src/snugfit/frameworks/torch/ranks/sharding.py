"""The remedy of sharding a job's state over its cards: when, what to write, and how it is run."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from snugfit.frameworks.torch import structure
from snugfit.frameworks.torch.follower import Follower, Seen
from snugfit.frameworks.torch.ranks import launchers
from snugfit.records.heap import STATE, Kind
from snugfit.records.job import JobTrace, Remedy

_LEAST_SHARE = 0.1  # Of the peak, for the state to be worth sharding.
_MORE_CARDS = (2, 4, 8, 16, 32, 64)
_SHARE_OF_THE_LIMIT = 0.8  # To aim at. Gathered weights and NCCL's buffers come on top.
_LAST_STAGE = 3
_MICRO_BATCHES = 2  # The fewest that accumulate.
_WEIGHTS_TO_WRAP = 10_000_000
_BY_SIZE = f"partial(size_based_auto_wrap_policy, min_num_params={_WEIGHTS_TO_WRAP:_})"


def worth_trying(
    seen: Seen, trace: JobTrace, at_peak: Counter[Kind], limit: int | None
) -> Iterator[Remedy]:
    state, peak = sum(at_peak[kind] for kind in STATE), sum(at_peak.values())
    if not (trace.simulated and seen.optimizer) or state < _LEAST_SHARE * peak:
        return
    if seen.zero_stage is not None:
        for stage in range(max(2, seen.zero_stage + 1), _LAST_STAGE + 1):
            code = f'"zero_optimization": {{"stage": {stage}}}'
            turn_on = partial(_at_stage, stage=stage)
            yield Remedy(f"ZeRO stage {stage}", code, False, turn_on, 0.1 * stage, "sharding")
    elif seen.uses_ddp and trace.place.ranks > 1:
        yield Remedy("sharding with FSDP", _code(seen), False, _turn_on(seen), 0.25, "sharding")
    elif seen.trainer and trace.place.ranks == len(trace.place.peaks or [0]) == 1 and limit:
        spare = _SHARE_OF_THE_LIMIT * limit - (peak - state)
        count = next((count for count in _MORE_CARDS if state / count < spare), None)
        if count and peak > limit:
            is_lightning = seen.trainer in ("lightning", "fabric")
            start = f"devices={count}" if is_lightning else f"torchrun --nproc-per-node {count} ..."
            name, code = f"sharding with FSDP over {count} cards", f"{_code(seen)}\n{start}"
            # Each card keeps its batch, so a step takes more samples. It is the dearest remedy.
            yield Remedy(name, code, True, _turn_on(seen, count), 2, "sharding")


def _code(seen: Seen) -> str:
    if seen.trainer == "trainer":
        return f"fsdp={_trainers_flag()!r}"
    if seen.trainer == "accelerate":
        settings = ", ".join(f"{name}={value!r}" for name, value in _plugin_settings(seen).items())
        return f"Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin({settings}))"
    if seen.trainer:
        return f"strategy=FSDPStrategy(auto_wrap_policy={_BY_SIZE})"
    blocks = ", ".join(f"*{path}" for path, _ in seen.model.stacks)
    return (
        f"for part in [{blocks}{', ' * bool(blocks)}{seen.model.name}]:  # In place of DDP.\n"
        "    if list(part.parameters()): torch.distributed.fsdp.fully_shard(part)"
    )


def _turn_on(seen: Seen, cards: int | None = None) -> Callable[..., Any]:
    return partial(_shard, plugin=_plugin_settings(seen), cards=cards)


def _shard(follower: Follower, plugin: dict[str, Any], cards: int | None) -> Any:
    if cards:  # As that many machines, since this one has counted its cards.
        os.environ.update(launchers.variables(0, 1, cards))
    follower.rank_options.update(fsdp=plugin, more_cards=cards)
    return nullcontext()


def _at_stage(follower: Follower, stage: int) -> Any:
    follower.rank_options["zero_stage"] = stage
    return nullcontext()


def _trainers_flag() -> bool | str:
    is_old = sys.modules["transformers"].__version__.startswith("4.")
    return "full_shard auto_wrap" if is_old else True


def _plugin_settings(seen: Seen) -> dict[str, Any]:
    if seen.model.is_from_transformers:
        return {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap"}
    by_size = {"auto_wrap_policy": "size_based_wrap", "min_num_params": _WEIGHTS_TO_WRAP}
    return {"fsdp_version": 2, **by_size}


def _accumulates(follower: Follower) -> bool:
    """Between micro-batches a trainer's FSDP keeps whole gradients, so it must know of them."""
    return bool(follower.loaders.resized) and "WORLD_SIZE" in os.environ


def change_trainer(follower: Follower, settings: Any) -> None:
    """`settings` are Transformers' TrainingArguments."""
    if _accumulates(follower) and not settings.deepspeed:
        settings.gradient_accumulation_steps = _MICRO_BATCHES
    if "fsdp" in follower.rank_options:
        if follower.rank_options["more_cards"]:
            del vars(settings)["_setup_devices"]  # It is cached, and found one card.
        settings.fsdp = _trainers_flag()
        settings.__post_init__()


def change_accelerator(follower: Follower, options: dict[str, Any]) -> None:
    if _accumulates(follower) and "gradient_accumulation_plugin" not in options:
        options["gradient_accumulation_steps"] = _MICRO_BATCHES
    if plugin := follower.rank_options.get("fsdp"):
        options["fsdp_plugin"] = sys.modules["accelerate"].FullyShardedDataParallelPlugin(**plugin)


def change_lightning(follower: Follower, package: Any, options: dict[str, Any]) -> None:
    if _accumulates(follower) and hasattr(package, "Trainer"):
        options["accumulate_grad_batches"] = _MICRO_BATCHES
    if "fsdp" in follower.rank_options:
        from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

        policy = partial(size_based_auto_wrap_policy, min_num_params=_WEIGHTS_TO_WRAP)
        options["strategy"] = package.strategies.FSDPStrategy(auto_wrap_policy=policy)
        options["num_nodes"] = follower.rank_options["more_cards"] or options.get("num_nodes", 1)


def instead_of_ddp(follower: Follower, model: Any) -> Any:
    """An optimizer that was made earlier gets the sharded weights."""
    from torch.distributed.fsdp import fully_shard

    names = {weight: name for name, weight in model.named_parameters()}
    for part in [*(block for _, stack, _ in structure.stacks(model) for block in stack), model]:
        if list(part.parameters()):
            fully_shard(part)
    sharded = dict(model.named_parameters())
    for group in (group for optimizer in follower.optimizers for group in optimizer.param_groups):
        group["params"] = [sharded.get(names.get(weight), weight) for weight in group["params"]]
    vars(model).update(module=model, no_sync=nullcontext)
    return model
