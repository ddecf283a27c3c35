"""PyTorch jobs with loops of their own. The truth is a whole run on the simulated card."""

import json
import subprocess
import sys

import pytest

from snugfit.devices.nvml import visible_cards
from snugfit.records.sizes import GIB, MIB

LOOP = """
    import sys, torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    batch, half = int(sys.argv[1]), "half" in sys.argv
    layers = [layer for _ in range(6) for layer in (nn.Linear(512, 512), nn.GELU())]
    net = nn.Sequential(nn.Embedding(1000, 512), *layers, nn.Linear(512, 1000)).to("cuda")
    tokens = torch.randint(1000, (2048, 256))
    loader = DataLoader(TensorDataset(tokens, tokens), batch, shuffle=True, pin_memory=True)
    optimizer = torch.optim.AdamW(net.parameters())
    for epoch in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=half):
                loss = nn.functional.cross_entropy(net(x.cuda()).flatten(0, 1), y.cuda().flatten())
            loss.backward()
            optimizer.step()
"""
FINE_TUNING = """
    import torch
    body = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(4)])
    model = torch.nn.Sequential(body.requires_grad_(False), torch.nn.Linear(2048, 2)).cuda()
    def train():
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad])
        for epoch in range(30):
            optimizer.zero_grad()
            model(torch.ones(32, 2048).cuda()).sum().backward()
            optimizer.step()
            torch.save(model[1].state_dict(), "last.pt")
    train()
    model[1].load_state_dict(torch.load("last.pt"))
    body.requires_grad_(True)
    train()
"""
SMALL_MODEL = """
    import torch
    net = torch.nn.Linear(64, 1024).cuda()
    optimizer = torch.optim.SGD(net.parameters())
    def step():
        net(torch.ones(8, 64).cuda()).sum().backward()
        optimizer.step()
"""


def what_if(answer, words):
    [found] = (one for one in answer["what_ifs"] if one["change"].startswith(words))
    return found


def test_a_plan_is_true_of_a_whole_run_and_so_is_its_advice(plan, whole_run):
    answer = plan(LOOP, "--memory", "1200MiB", arguments=[256])
    assert (answer["fits"], answer["simulated"], answer["batch_size"]) == (False, True, 256)
    assert answer["diagnosis"]["cause"] == "activations"
    assert answer["by_kind"]["weights"] == pytest.approx(4 * (1000 * 1024 + 6 * 512**2), rel=0.01)
    assert next(iter(answer["by_line"])) == "train.py:15"

    required = answer["required_bytes"]
    assert whole_run(256, memory=required) == pytest.approx(answer["peak_bytes"], rel=0.003)
    assert whole_run(256, memory=int(0.95 * required)) is None
    assert whole_run(answer["max_batch_size"], memory=1200 * MIB) > 1000 * MIB
    half = what_if(answer, "mixed precision")
    assert whole_run(256, "half") == pytest.approx(half["peak_bytes"], rel=0.02)
    accumulation = what_if(answer, "gradient accumulation")
    assert (accumulation["fits"], accumulation["changes_results"]) == (True, False)
    assert "batch_size=64\n(loss / 4).backward()" in accumulation["code"]


def test_advice_uses_the_scripts_own_batch_size_and_names(plan):
    script = """
        import torch
        from torch import nn
        from torch.utils.data import DataLoader, TensorDataset

        class Experiment:
            def __init__(self):
                blocks = [nn.Sequential(nn.LazyLinear(512), nn.GELU()) for _ in range(8)]
                self.critic = nn.Sequential(nn.Identity(), nn.Sequential(*blocks)).cuda()
                self.critic(torch.zeros(16, 512).cuda())

            def train(self):
                optimizer = torch.optim.SGD(self.critic.parameters())
                rows = torch.zeros(1, 1024, 512).expand(640, -1, -1)
                for chosen, rejected in DataLoader(TensorDataset(rows, rows), 16):
                    pairs = torch.cat([chosen, rejected]).cuda()
                    found = self.critic(pairs).mean(1)
                    ((found @ found.T).mean() + self.critic(pairs[:3, 0]).mean()).backward()
                    optimizer.step()

        Experiment().train()
    """
    answer = plan(script, "--memory", "4GiB")
    assert [call["batch_size"] for call in answer["calls"]] == [16]
    accumulation = what_if(answer, "gradient accumulation")
    assert "batch_size=8\n" in accumulation["code"]
    assert accumulation["changes_results"]  # Its loss compares the samples of a batch.
    assert "*self.critic[1]" in what_if(answer, "activation checkpointing")["code"]
    assert next(iter(answer["by_layer"])).startswith("1.*.")


def test_a_job_is_followed_past_its_saves_to_its_last_stage(plan, job, whole_run):
    answer = plan(FINE_TUNING, "--memory", "200MiB")
    assert (answer["fits"], answer["stopped"], answer["max_batch_size"]) == (False, None, 0)
    assert answer["diagnosis"]["cause"] == "model-state"
    assert [path.name for path in job.iterdir()] == ["train.py"]
    assert whole_run() == pytest.approx(answer["peak_bytes"], rel=0.003)


def test_a_what_if_is_priced_on_the_whole_job(plan):
    script = """
        import torch
        net = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(16)]).cuda()
        for step in range(3):
            net(torch.ones(16000, 1024, device="cuda")).mean().backward()
        with torch.no_grad():
            net(torch.ones(120000, 1024, device="cuda"))
    """
    answer = plan(script, "--memory", "1200MiB")
    assert (answer["fits"], answer["calls"][0]["name"]) == (False, "evaluation")
    for_training = "activation checkpointing", "gradient accumulation"
    alone = [one for one in answer["what_ifs"] if "+" not in one["change"]]
    assert not any(one["change"].startswith(for_training) for one in alone)


def test_an_evaluation_without_no_grad_is_a_leak_that_no_batch_size_cures(plan):
    script = """
        import torch
        from torch.utils.data import DataLoader
        net = torch.nn.Sequential(torch.nn.Linear(4, 2**14), torch.nn.Tanh()).cuda()
        optimizer = torch.optim.SGD(net.parameters())
        for epoch in range(50):
            net.train()
            for x in DataLoader(torch.ones(10**5, 4), 64):
                net(x.cuda()).sum().backward()
                optimizer.step()
            net.eval()
            total = 0
            for x in DataLoader(torch.ones(2**19, 4), 64):
                total += net(x.cuda()).sum()
    """
    answer = plan(script, "--gpu", "T4")
    assert answer["peak_bytes"] == pytest.approx(2**19 * 2**14 * 4, rel=0.01)
    assert (answer["diagnosis"]["cause"], answer["max_batch_size"]) == ("leak", 0)
    assert "train.py:13" in answer["growing"]
    fitting = [one["change"] for one in answer["what_ifs"] if one["fits"]]
    assert fitting[0] == "evaluating without gradients"


def test_a_late_evaluation_in_another_module_counts_whatever_its_name(plan, job):
    (job / "utils.py").write_text(
        "import torch\n"
        "def log_and_save(net, step):\n"
        "    if step % 500 == 499:\n"
        "        net(torch.ones(2**20, 64).cuda())\n"
    )
    loop = """
    import utils
    for number in range(10**6):
        step()
        utils.log_and_save(net, number)
    """
    answer = plan(SMALL_MODEL + loop, "--gpu", "T4")
    assert (answer["fits"], answer["stopped"]) == (True, None)
    assert answer["peak_bytes"] == pytest.approx(2**20 * (1024 + 64) * 4, rel=0.01)


def test_a_job_that_fails_halfway_gets_no_verdict(run_plan):
    done = run_plan(SMALL_MODEL + "    step()\n    raise KeyError('accuracy')", "--gpu", "T4")
    assert done.returncode == 3
    assert done.stdout.startswith("No verdict: planning stopped")
    assert "KeyError" in done.stdout


@pytest.mark.skipif(bool(visible_cards()), reason="the local card would be the target")
def test_with_no_card_the_smallest_that_fit_are_listed(plan):
    data = "    data = torch.zeros(2**32, device='cuda')\n    step()"
    answer = plan(SMALL_MODEL + data)
    assert answer["by_kind"]["data"] == 16 * GIB
    assert all(int(card.split("(")[1].split()[0]) >= 20 for card in answer["cards_that_fit"])
    assert len(answer["cards_that_fit"]) == 3


def test_a_memory_fraction_and_the_allocators_settings_count(plan):
    script = """
        import torch
        torch.cuda.set_per_process_memory_fraction(0.25)
        net = torch.nn.Linear(4, 1).cuda()
        whole = torch.empty(3 * 2**30, dtype=torch.uint8, device="cuda")
        del whole
        pinning = torch.empty(2**27, dtype=torch.uint8, device="cuda")
        net(torch.ones(200 * 2**20, 4, device="cuda"))[0].item()
    """
    stock = plan(script, "--gpu", "T4")
    assert stock["limit_bytes"] == pytest.approx(14.75 * GIB / 4, rel=0.02)
    assert stock["fits"] is False
    priced = what_if(stock, "expandable segments")
    changed = plan(script, "--gpu", "T4", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert changed["required_bytes"] == priced["required_bytes"] < 0.7 * stock["required_bytes"]


def test_attention_takes_the_kernel_that_the_card_has(plan):
    script = """
        import torch
        net = torch.nn.MultiheadAttention(512, 8, batch_first=True).cuda().bfloat16()
        x = torch.ones(4, 4096, 512).cuda().bfloat16()
        net(x, x, x, need_weights=False)[0].sum().backward()
    """
    scores = 4 * 8 * 4096**2 * 2
    assert plan(script, "--gpu", "T4")["peak_bytes"] > 2 * scores
    assert plan(script, "--gpu", "A100 40GB")["peak_bytes"] < scores / 3


def test_a_notebook_with_magics_and_a_compiled_model(cli, job):
    cells = [
        "%pip install nothing\n!nvidia-smi\nimport torch",
        "%%time\nnet = torch.compile(torch.nn.Linear(8192, 8192).cuda())",
        "net(torch.ones(8, 8192).cuda()).sum().backward()",
    ]
    notebook = {"cells": [{"cell_type": "code", "source": cell} for cell in cells], "nbformat": 4}
    (job / "train.ipynb").write_text(json.dumps(notebook))
    answer = json.loads(cli("plan", "--json", "--gpu", "T4", "train.ipynb", cwd=job).stdout)
    assert answer["by_kind"]["gradients"] == pytest.approx(4 * 8192**2, rel=0.01)
    assert any("torch.compile" in caveat for caveat in answer["caveats"])


def test_a_shell_command_is_planned_by_its_largest_job(cli, job):
    (job / "train.py").write_text(
        "import sys, torch\n"
        "net = torch.nn.Linear(4, 1024).cuda()\n"
        "with torch.no_grad(): net(torch.ones(int(sys.argv[1]), 4).cuda())"
    )
    command = f"{sys.executable} train.py 1000000 && {sys.executable} train.py 10"
    done = cli("plan", "--json", "--memory", "1GiB", "--", "sh", "-c", command, cwd=job)
    assert (done.returncode, json.loads(done.stdout)["batch_size"]) == (1, 10**6)


def test_a_job_on_the_cpu(plan):
    script = """
        import torch
        net = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.Tanh())
        optimizer = torch.optim.SGD(net.parameters())
        for step in range(1000):
            net(torch.ones(2**16, 64)).sum().backward()
            optimizer.step()
    """
    answer = plan(script, "--device", "cpu", "--memory", "1GiB")
    assert (answer["fits"], answer["simulated"]) == (False, False)
    assert answer["peak_bytes"] == pytest.approx(2 * 2**16 * 4096 * 4, rel=0.02)


def test_a_module_is_planned_and_left_as_it_was():
    program = """
import snugfit, torch
net = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 10))
before = net[0].weight.clone()
x, y = torch.ones(2, 4096), torch.zeros(2, dtype=torch.long)
plan = snugfit.plan_model(net, x, y, batch_size=512, gpu="T4")
assert (plan.fits, plan.simulated, plan.batch_size) == (True, True, 512)
assert 4 <= plan.peak_bytes / net[0].weight.nbytes <= 5.5
assert torch.equal(before, net[0].weight) and net[0].weight.grad is None
assert str(plan).startswith("It fits")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_scan_runs_on_a_card_that_the_build_has_no_kernels_of_its_own_for(plan):
    script = SMALL_MODEL + "    step()\n    torch.ones(999).cuda().cumsum(0).sort()"
    assert plan(script, "--gpu", "RTX 4090")["fits"]


def test_a_checkpoint_that_ends_by_saving_its_output_is_planned_exactly(plan, whole_run):
    script = """
        import torch
        from torch.utils.checkpoint import checkpoint
        layers = torch.nn.Linear(1024, 1024), torch.nn.LayerNorm(1024)
        block, x = torch.nn.Sequential(*layers).cuda(), torch.ones(4096, 1024).cuda()
        for _ in range(6):
            x = checkpoint(block, x, use_reentrant=False)
        x.sum().backward()
    """
    answer = plan(script, "--gpu", "A100 80GB")
    assert (answer["fits"], answer["peak_bytes"]) == (True, whole_run())
