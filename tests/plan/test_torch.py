import json

import pytest

from snugfit.devices.nvml import visible_cards

LOOP = """
    import sys, torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    batch, half = int(sys.argv[1]), "half" in sys.argv
    assert torch.cuda.is_available()
    device = torch.device("cuda")
    convolutions = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)
    net = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    net.to(device)
    data = TensorDataset(torch.randn(4096, 3, 64, 64), torch.randint(10, (4096,)))
    loader = DataLoader(data, batch, shuffle=True, num_workers=2, pin_memory=True)
    optimizer = torch.optim.AdamW(net.parameters())
    scaler = torch.amp.GradScaler("cuda", enabled=half)
    for epoch in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda", enabled=half):
                loss = nn.functional.cross_entropy(net(x.cuda(non_blocking=True)), y.to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            print(loss.item())
        with torch.no_grad(), torch.autocast("cuda", enabled=half):
            right = sum((net(x.to(0)).argmax(1).cpu() == y).sum().item() for x, y in loader)
"""
FEATURE_MAP = 256 * 32 * 64 * 64 * 4


def test_the_largest_batch_fits_when_it_is_planned_again(plan):
    answer = plan(LOOP, "--memory", "400MiB", arguments=[256])
    assert (answer["fits"], answer["batch_size"], answer["stopped"]) == (False, 256, None)
    assert 3 * FEATURE_MAP <= answer["peak_bytes"] < 4 * FEATURE_MAP
    assert "data" not in answer["by_kind"]  # It stays on the host.
    assert answer["by_layer"].get("Linear 5", 0) < FEATURE_MAP / 100
    assert answer["diagnosis"]["cause"] == "activations"
    assert "Conv2d" in json.dumps(answer["diagnosis"])
    assert "the allowance" in json.dumps(answer["diagnosis"])  # It must not pass for holes.

    again = plan(LOOP, "--memory", "400MiB", arguments=[answer["max_batch_size"]])
    assert (again["fits"], again["borderline"]) == (True, True)

    half = plan(LOOP, "--gpu", "T4", arguments=[256, "half"])
    [priced] = (one for one in answer["what_ifs"] if one["change"] == "mixed precision")
    assert half["peak_bytes"] < 0.6 * answer["peak_bytes"]
    assert priced["peak_bytes"] == pytest.approx(half["peak_bytes"], rel=0.1)


@pytest.mark.skipif(bool(visible_cards()), reason="the local card would be the target")
def test_with_no_card_the_smallest_that_fit_are_listed(run_plan):
    script = """
        import torch

        data = torch.zeros(2**28, 16, device="cuda")
        net = torch.nn.Linear(16, 1).cuda()
        optimizer = torch.optim.SGD(net.parameters())
        while True:
            net(data[:64]).sum().backward()
            optimizer.step()
    """
    done = run_plan(script)
    assert done.returncode == 0
    assert "data 16.00 GiB" in done.stdout
    assert "L4 (24 GiB)" in done.stdout
    assert "T4" not in done.stdout
    assert "Planning stopped" in done.stdout


def test_a_shape_that_depends_on_data_is_named(plan):
    script = """
        import torch

        class Picky(torch.nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                return y[y > 0]

        net = Picky(512, 512).cuda()
        net(torch.ones(512, 512).cuda()).sum().backward()
    """
    answer = plan(script, "--gpu", "T4")
    assert "the shape of index in Picky" in answer["caveats"][0]


def test_every_way_to_the_card_counts(plan):
    script = """
        import torch

        is_recent = hasattr(torch, "accelerator")
        net = torch.nn.Linear(16, 1).to(torch.accelerator.current_accelerator() if is_recent else 0)
        net.to(0)
        weight, size = next(net.parameters()), 2**24
        assert weight.is_cuda
        torch.cuda.Event(enable_timing=True).record()
        on_host = torch.ones(size)
        on_card = [
            on_host.to(weight.device),
            on_host.to(device="cuda:0", dtype=torch.int32),
            on_host.type(torch.cuda.FloatTensor),
            torch.ones(size, device=weight.device),
        ]
        torch.set_default_device("cuda")
        on_card.append(torch.ones(size))
        net(torch.ones(4, 16)).sum().backward()
    """
    assert plan(script, "--gpu", "T4")["peak_bytes"] == pytest.approx(5 * 4 * 2**24, rel=0.01)


def test_attention_on_a_card_never_forms_its_scores(plan):
    script = """
        import torch

        net = torch.nn.TransformerEncoderLayer(64, 8, 64, dropout=0.1, batch_first=True).cuda()
        net(torch.ones(2, 4096, 64).cuda()).sum().backward()
    """
    assert plan(script, "--gpu", "T4")["peak_bytes"] < 2 * 8 * 4096**2 * 4 / 10


def test_loops_are_cut_short_to_reach_the_validation_and_the_second_stage(plan, job):
    (job / "stages.py").write_text(
        "import torch\n"
        "def train(net, optimizer, rows):\n"
        "    for epoch in range(500):\n"
        "        for start in range(0, 10**6, 8):\n"
        "            net(torch.ones(8, 64).cuda()).sum().backward()\n"
        "            optimizer.step()\n"
        "        if (epoch + 1) % 100 == 0:\n"
        "            with torch.no_grad():\n"
        "                net(torch.ones(rows, 64).cuda())\n"
    )
    script = """
        import torch, stages

        net = torch.nn.Linear(64, 1024).cuda()
        for rows in (100, 2**16):
            stages.train(net, torch.optim.SGD(net.parameters()), rows)
    """
    answer = plan(script, "--gpu", "T4")
    assert answer["stopped"] is None
    assert answer["peak_bytes"] == pytest.approx(2**16 * (1024 + 64) * 4, rel=0.01)


def test_autocast_on_a_card_widens_a_softmax(plan):
    script = """
        import torch

        net = torch.nn.Linear(16, 4096).cuda()
        with torch.autocast("cuda"):
            scores = net(torch.ones(4096, 16).cuda())
            assert (scores.dtype, scores.softmax(1).dtype) == (torch.float16, torch.float32)
    """
    assert plan(script, "--gpu", "T4")["stopped"] is None


def test_mapped_weights_count_and_a_checkpoint_may_hold_dropout(plan):
    script = """
        import torch
        from torch.utils.checkpoint import checkpoint

        net = torch.nn.Sequential(torch.nn.Linear(4096, 4096, device="meta"), torch.nn.Dropout())
        for name, weight in list(net[0].named_parameters()):
            mapped = torch.frombuffer(bytearray(weight.nbytes), dtype=weight.dtype)
            setattr(net[0], name, torch.nn.Parameter(mapped.view(weight.shape)))
        checkpoint(net, torch.ones(16, 4096), use_reentrant=False).sum().backward()
    """
    answer = plan(script, "--gpu", "T4")
    assert answer["stopped"] is None
    assert answer["by_kind"]["weights"] == pytest.approx(4 * 4096**2, rel=0.01)


@pytest.mark.parametrize(
    ("loop", "condition"),
    [
        ("turn in range(300)", "turn == int(0.3 * every)"),
        ("turn in range(1000)", "turn % 20 == 0 and turn and loss.item() < 1e9"),
        ("turn, _ in enumerate(DataLoader(range(999)), start=1)", "turn % every == 0"),
        ("_, turn in zip('abc', (1, 1, 2))", "turn > 1"),
    ],
)
def test_a_turn_that_a_loop_singles_out_is_taken(plan, loop, condition):
    script = f"""
        import torch
        from torch.utils.data import DataLoader

        net, every = torch.nn.Linear(64, 1024).cuda(), 250
        optimizer = torch.optim.SGD(net.parameters())
        for warm_up in range(100):
            net(torch.ones(8, 64).cuda()).sum().backward()
            optimizer.step()
        for {loop}:
            (loss := net(torch.ones(8, 64).cuda()).sum()).backward()
            optimizer.step()
            if {condition}:
                net(torch.ones(2**16, 64).cuda())
    """
    answer = plan(script, "--gpu", "T4")
    assert answer["peak_bytes"] > 2**16 * 1024 * 4
    assert "skipped in the loop at train.py:6" in answer["caveats"][-1]
