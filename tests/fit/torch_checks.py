"""Checks that run on the simulated card: torch_checks.py CHECK...

Each gets a fork of this process, and prints one JSON object.
"""

import ctypes
import gc
import io
import json
import os
import re
import signal
import sys
import traceback
from itertools import pairwise

import pytest
import torch
import torch._dynamo  # Every optimizer imports it, which each fork would do again.
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import snugfit
from benchmarks.torch_jobs import Transformer
from snugfit.frameworks.torch.fitting.install import Installation, install, turn_on
from snugfit.records.errors import DoesNotFit
from snugfit.records.fit_request import Request
from snugfit.records.sizes import GIB, MIB, parse_size
from snugfit.simulator import inside
from tests.fit.torch_hazards import layers, train, values_at


def fit_on_a_card_of(size, host_bytes=None):
    """Returns what is said from then on."""
    said = []
    inside.set_memory(size)
    install(Request(host_bytes=host_bytes, say=said.append))
    return said


def train_transformer(depth, width, batch, steps=3):
    with torch.device("cuda"):
        model = Transformer(depth, width, 1024)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(torch.randint(1024, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def check_a_billion_weights_train_with_adam_in_4_gib():
    said = fit_on_a_card_of(4 * GIB, host_bytes=20 * GIB)
    model = train_transformer(20, 2048, (2, 1024))
    assert sum(weight.numel() for weight in model.parameters()) > 1e9
    assert re.search(r"(?s)offloaded.*host RAM.*x as long \(modelled\).*bit for bit", said[0])


def check_recomputation_alone_shrinks_activations_tenfold():
    inside.set_memory(80 * GIB)
    train_transformer(64, 256, (64, 512), steps=2)
    stock = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    fit_on_a_card_of(stock // 10, host_bytes=1)
    train_transformer(64, 256, (64, 512), steps=2)
    assert inside.bytes_copied().to_host < MIB


def check_a_job_that_fits_moves_nothing():
    said = fit_on_a_card_of(8 * GIB)
    train_transformer(2, 256, (8, 256))
    assert not said
    assert inside.bytes_copied().to_host < MIB


def check_what_has_not_changed_is_copied_to_the_host_once():
    fit_on_a_card_of(256 * MIB)
    with torch.device("cuda"), torch.no_grad():
        model, copied = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(40))), []
        for _ in range(6):
            model(torch.ones(8, 2048))
            copied.append(inside.bytes_copied())
    assert copied[-1].to_host == copied[-2].to_host <= 41 * 16 * MIB
    assert copied[-1].to_card - copied[-2].to_card < 32 * 16 * MIB  # Some stay on the card.


def check_a_refusal_comes_before_any_update_with_a_budget_that_does():
    def attempt(budget):
        with turn_on(budget, host_bytes=3 * GIB):
            train_transformer(24, 1024, (2, 256), steps=2)

    hook = sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook
    updates = []
    hook(lambda *_: updates.append(1))
    with pytest.raises(DoesNotFit, match="host RAM") as refusal:
        attempt(GIB)
    assert not updates
    budget = parse_size(re.search(r"--memory (\w+)", str(refusal.value))[1])
    del refusal
    attempt(budget)
    assert budget < 5 * GIB


def check_fit_model_works_after_a_notebook_cell_has_run_out():
    inside.set_memory(256 * MIB)
    data = [torch.ones(4 * MIB, device="cuda") for _ in range(8)]
    try:
        train_transformer(6, 512, (8, 256))
    except torch.OutOfMemoryError as error:
        sys.last_value = error
    assert torch.cuda.memory_allocated() > 200 * MIB
    snugfit.fit_model(nn.Identity())
    train_transformer(6, 512, (16, 256), steps=1)
    assert data[0].untyped_storage().snugfit_buffer.away


def check_nothing_is_said_after_a_refusal():
    said = []
    installation = Installation(Request(256 * MIB, host_bytes=1, say=said.append))
    with pytest.raises(DoesNotFit):
        train_transformer(4, 1024, (2, 256))
    installation.finish()
    assert not said


def check_what_must_stay_on_the_card_is_named():
    fit_on_a_card_of(256 * MIB)
    tensors = []
    with pytest.raises(torch.OutOfMemoryError, match=r"__main__, which took data_ptr\(\)"):
        for _ in range(9):
            tensors.append(torch.ones(8 * MIB, device="cuda"))
            tensors[-1].data_ptr()


def check_a_cuda_graph_is_refused_if_its_tensors_cannot_all_stay():
    fit_on_a_card_of(256 * MIB)
    tensors = [torch.ones(8 * MIB, device="cuda") for _ in range(9)]
    with pytest.raises(DoesNotFit, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensors[0].add_(1)


def check_a_captured_graph_keeps_its_tensors():
    fit_on_a_card_of(256 * MIB)
    source = torch.ones(4 * MIB, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        result = source + 1
    others = [torch.ones(8 * MIB, device="cuda") for _ in range(16)]
    assert others[0].untyped_storage().snugfit_buffer.away
    assert not any(one.untyped_storage().snugfit_buffer.away for one in (source, result))


def check_the_sanitizer_finds_no_race():
    from torch.cuda import _sanitizer

    _sanitizer.enable_cuda_sanitizer()
    fit_on_a_card_of(200 * MIB)
    train_transformer(6, 512, (8, 256), steps=4)
    assert inside.bytes_copied().to_host > 200 * MIB
    tensor = torch.ones(9, device="cuda")
    with pytest.raises(_sanitizer.CUDASanitizerErrors), torch.cuda.stream(torch.cuda.Stream()):
        tensor.add_(1)  # So it was watching.


def check_a_signal_handler_never_runs_in_the_middle_of_a_move():
    def save(*_):
        torch.save(tensors[len(sizes) % 40], file := io.BytesIO())
        sizes.append(file.tell())
        signal.setitimer(signal.ITIMER_REAL, 0.003 * (len(sizes) < 30))

    set_handler = signal.signal
    fit_on_a_card_of(16 * MIB)
    tensors, sizes = [torch.ones(MIB // 4, device="cuda") for _ in range(40)], []
    set_handler(signal.SIGALRM, save)  # As a notebook's kernel does.
    assert signal.getsignal(signal.SIGALRM) is save
    save()
    while len(sizes) < 30:
        for tensor in tensors:
            tensor.add_(1)
    assert min(sizes) > MIB


def check_a_convolution_gets_the_workspace_that_it_would_have_had():
    def temporary_bytes():
        torch.cuda.reset_peak_memory_stats()
        nn.functional.conv2d(images, kernel, padding=1)
        requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
        return requested["peak"] - requested["current"]

    images = torch.ones(64, 256, 32, 32, dtype=torch.half, device="cuda")
    kernel = torch.ones(256, 256, 3, 3, dtype=torch.half, device="cuda")
    needed = temporary_bytes()
    assert needed > 64 * MIB
    torch.cuda.empty_cache()
    said = fit_on_a_card_of(400 * MIB)
    others = [torch.ones(MIB // 4, device="cuda") for _ in range(290)]
    temporary_bytes()  # PyTorch remembers the algorithm that this call ends up with.
    del others
    assert temporary_bytes() == needed
    assert not said


def check_it_says_when_pytorch_takes_another_formula():
    said, weight = fit_on_a_card_of(GIB), torch.ones(9, device="cuda", requires_grad=True)
    weight.detach().prod(), weight.masked_fill(weight > 0, torch.tensor(1.0))
    assert not said
    weight.prod()
    assert "gradient of prod" in said[0]


def check_values_of_logits_that_run_by_rows():
    def gradients():
        torch.manual_seed(0)
        head = nn.Linear(16, 2048).cuda()
        targets = torch.randint(2048, (8192,)).index_fill(0, torch.arange(900), -100)
        loss = nn.functional.cross_entropy(head(torch.randn(8192, 16).cuda()), targets.cuda())
        loss.backward()
        return [one.detach().cpu() for one in (loss, head.weight.grad, head.bias.grad)]

    expected = gradients()
    torch.cuda.empty_cache()
    said = fit_on_a_card_of(56 * MIB)  # The logits alone are 64 MiB.
    torch.testing.assert_close(gradients(), expected)
    assert any("by rows" in line and "rounding" in line for line in said)


def check_values_of_a_concatenation_that_does_not_fit_beside_its_inputs():
    said = fit_on_a_card_of(56 * MIB)
    tensors = [torch.rand(MIB // 4) for _ in range(36)]
    assert torch.equal(torch.cat([one.cuda() for one in tensors]).cpu(), torch.cat(tensors))
    assert "same bits" in said[0]


def check_values_at_the_addresses_that_triton_is_given():
    import triton
    import triton.language as tl

    @triton.jit
    def add_one(source, target):
        tl.store(target, tl.load(source) + 1)

    # The simulated card skips kernels, so this does the work, on what the launcher asks for.
    launcher = """def launch(*args):
        real(*args)
        source, target = (values_at(one.data_ptr(), len(one)) for one in args[-1])
        target[:] = source + 1"""
    said = fit_on_a_card_of(56 * MIB)
    tensors = [torch.zeros(MIB // 2, device="cuda") for _ in range(60)]
    kernel = add_one[(1,)](*tensors[:2]).run
    exec(launcher, names := {"__name__": "triton.a", "real": kernel.launch, "values_at": values_at})
    kernel.launch = names["launch"]
    for source, target in pairwise(tensors):  # No operation comes between the launches.
        add_one[(1,)](source, target)
    assert [one.mean().item() for one in tensors] == list(range(60))
    assert not said


def check_values_at_the_addresses_that_bitsandbytes_is_given():
    import bitsandbytes

    def update(*arguments):
        weight, gradient, state = (one.value for one in arguments[:3])
        weight, gradient = (values_at(one, arguments[-1].value) for one in (weight, gradient))
        state = values_at(state, len(weight), ctypes.c_uint8)
        state += gradient > 0
        weight -= gradient / 100 + state / 1000

    def weights():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(40))).cuda()
        train(model, "cuda", rows=8, width=512, optimizer=bitsandbytes.optim.Adam8bit)
        return [one.detach().cpu() for one in model.parameters()]

    bitsandbytes.backends.cuda.ops.str2optimizer8bit_blockwise["adam"] = [update]
    expected = weights()
    gc.collect(), torch.cuda.empty_cache()
    fit_on_a_card_of(torch.cuda.max_memory_reserved() // 3)
    assert all(map(torch.equal, weights(), expected))


def check_values_of_tensors_that_are_too_large_for_the_card():
    said, table = fit_on_a_card_of(56 * MIB), torch.rand(MIB // 4, 64)
    rows = torch.randint(len(table), (len(table),))
    assert torch.equal(table.cuda()[rows.cuda()].cpu(), table[rows])
    scratch = torch.zeros(table.shape, device="cuda")
    torch.neg(table[:9].cuda(), out=scratch[:9])
    assert torch.equal(scratch[:10].cpu(), nn.functional.pad(-table[:9], (0, 0, 0, 1)))
    assert any("stays in host RAM" in line for line in said)


def check_values_of_gradients_that_pytorch_finds_by_tracing():
    def gradients():
        torch.manual_seed(0)
        query, bias = (torch.randn(1, 1, 128, 16).cuda().requires_grad_() for _ in range(2))
        scores = flex_attention(*[query] * 3, lambda score, b, h, i, j: score + bias[b, h, j, 0])
        scores = torch.cond(scores.sum() > 0, torch.sin, torch.cos, [scores])[0].transpose(0, 1)
        lengths = torch.tensor([128]), torch.tensor([3])  # These stay on the host.
        nn.functional.ctc_loss(scores, torch.tensor([[1, 2, 3]]).cuda(), *lengths).backward()
        return query.grad, bias.grad

    expected, said = gradients(), fit_on_a_card_of(GIB)
    assert all(map(torch.equal, gradients(), expected))
    assert not said


def check_values_under_data_parallel():
    def weights():
        torch.manual_seed(0)
        model = nn.DataParallel(layers("cuda", 24, 256).eval())
        return [one.detach().cpu() for one in train(model, "cuda", rows=512, width=256)]

    expected = weights()
    torch.cuda.empty_cache()
    with turn_on(torch.cuda.max_memory_reserved(0) * 2 // 3) as outcome:
        assert all(map(torch.equal, weights(), expected))
    assert outcome.host_bytes


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if not os.fork():
            try:
                error = globals()[name]()
            except BaseException:
                error = traceback.format_exc()
            print(json.dumps({"name": name, "error": error}), flush=True)
            os._exit(0)
        os.wait()
