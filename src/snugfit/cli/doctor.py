"""Check this machine: its cards and who holds them, what each framework sees, and its limits.

Each framework is loaded in a process of its own, which can take some seconds.
"""

import argparse
import shutil

from snugfit.cli import options
from snugfit.records.errors import InputError
from snugfit.report.as_json import json_line
from snugfit.watch.doctor.checkup import check_up

EXAMPLES = """\
examples:
  snugfit doctor
  srun --gres=gpu:1 snugfit doctor --json
  snugfit doctor --python ~/miniforge3/envs/train/bin/python"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("--python", metavar="PATH", help="check this interpreter's frameworks")
    parser.add_argument(
        "--timeout",
        type=options.duration,
        default="45s",
        metavar="TIME",
        help="how long each framework may take to answer (default: 45s)",
    )


def run(args: argparse.Namespace) -> int:
    if args.python and not shutil.which(args.python):
        raise InputError(f"There is no program {args.python!r}. Give the path of a python.")
    checkup = check_up(args.python, args.timeout)
    if args.json:
        print(json_line(checkup))
    else:
        from snugfit.report.doctor import checkup_view
        from snugfit.report.terminal import show

        show(checkup_view(checkup))
    return 0
