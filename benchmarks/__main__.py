"""Reruns every benchmark in turn, or those named. Each gets a process of its own."""

import argparse
import subprocess
import sys

# The arguments of each run that the page of benchmarks quotes.
RUNS = {
    "allocator": [[]],
    "explain": [[]],
    "plan": [[]],
    "plan_simulated": [[]],
    "plan_deep": [[]],
    "plan_large": [[]],
    "fit": [["graph"], ["xla"]],
    "fit_torch": [[]],
    "watch": [[]],
    "arrays": [[]],
    "numpy_suite": [[]],
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNS))
    names = parser.parse_args().names or RUNS
    if unknown := set(names) - set(RUNS):
        parser.error(f"There is no benchmark {', '.join(unknown)}.")
    failed = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        codes = [subprocess.call([*command, *words]) for words in RUNS[name]]
        if any(codes):
            failed.append(name)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
