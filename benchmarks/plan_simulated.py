"""Plans of TensorFlow, Keras and JAX jobs, against whole runs on the simulated GPU.

python -m benchmarks.plan_simulated [SCRIPT]...

Each script is planned for a T4, and then run to its end twice: on that card, and on one that has
only `required_bytes`. The framework's own counter gives each run's peak. With no script, it runs
those in `examples`.
"""

import json
import os
import statistics
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from snugfit.devices.cards import find_card

HERE = Path(__file__).absolute().parent
CARD, MIB = "T4", 1 << 20
COLUMNS = "Script", "Peak MiB", "Error on the card", "Required MiB", "Error there", "CPU seconds"


def run(*words, env=os.environ):
    """What it printed, and the CPU seconds of all its processes, those in the sandbox included."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        child = psutil.Popen([sys.executable, *words], cwd=folder, env=env, stdout=output)
        while child.poll() is None:
            with suppress(psutil.Error):
                for process in (child, *child.children(recursive=True)):
                    seconds[process.pid] = sum(process.cpu_times()[:2])
                child.wait(0.5)
        output.seek(0)
        return output.read(), sum(seconds.values())


def whole_run(script, pool=None, card=CARD, **variables):
    """The framework's peak on the card or in a pool of that size, or None if the script fails."""
    options = ["--gpu", card]
    if pool:
        reserve = 0 if '"torch"' in script.read_text() else 2  # MiB: the driver rounds a pool up.
        variables["TF_DEVICE_MIN_SYS_MEMORY_IN_MB"] = str(reserve)
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(pool / find_card(card).total_bytes)
        options += ["--memory", str(pool + reserve * MIB)]
    command = sys.executable, HERE / "true_peak.py", "counter", script
    printed, _ = run(
        "-m", "snugfit.simulator", *options, "--", *command, env=os.environ | variables
    )
    last = printed.rstrip().rpartition("\n")[2]
    return json.loads(last)["peak_bytes"] if last.startswith('{"peak_bytes"') else None


def measure(script):
    """The errors against both runs, with None for one that failed."""
    printed, seconds = run("-m", "snugfit", "plan", "--json", "--gpu", CARD, script)
    plan = json.loads(printed) if printed else {"unfaithful": "it failed"}
    if why := plan["unfaithful"] or plan["stopped"]:
        print(f"| {script.stem} | No verdict: {why} |", flush=True)
        return None, None
    peak, required = plan["peak_bytes"], plan["required_bytes"]
    errors = [truth and peak / truth - 1 for truth in map(whole_run, [script] * 2, (0, required))]
    ample, tight = ("Dies" if error is None else f"{error:+.1%}" for error in errors)
    cells = script.stem, peak // MIB, ample, required // MIB, tight, round(seconds)
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return errors


def main(*scripts):
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    paths = [Path(one).absolute() for one in scripts] or sorted(HERE.glob("examples/*.*"))
    by_run = zip(*map(measure, paths), strict=True)
    for where, found in zip(("On the card", "In required_bytes"), by_run, strict=True):
        if errors := [abs(error) for error in found if error is not None]:
            print(
                f"{where}, {len(errors)} of {len(paths)} ran. "
                f"The median error is {statistics.median(errors):.1%}, the worst {max(errors):.1%}."
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
