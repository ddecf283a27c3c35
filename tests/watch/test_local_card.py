"""`plan` with no card named, on a machine that has one."""

import json

from tests.watch.standin import GIB

SCRIPT = """\
import torch
net = torch.nn.Linear(16384, 16384).cuda()
optimizer = torch.optim.SGD(net.parameters())
net(torch.ones(8, 16384).cuda()).sum().backward()
optimizer.step()
"""


def test_a_plan_is_for_what_others_leave_of_the_card(stage):
    (stage.folder / "train.py").write_text(SCRIPT)
    alone = json.loads(stage.call("plan", "--json", "train.py").stdout)
    assert alone["fits"] and "GTX 1080" in alone["card"]
    assert 7 * GIB < alone["limit_bytes"] < 8 * GIB

    stage.hold(load=90)
    shared = stage.call("plan", "--json", "train.py")
    assert shared.returncode == 1
    assert json.loads(shared.stdout)["limit_bytes"] < GIB
