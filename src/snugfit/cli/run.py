"""Watch a job: is it really training on the GPU, and why did it die?

The job runs as it would alone, with the same input, output, signals and exit status. The verdict
goes to standard error.
"""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from snugfit.cli import options
from snugfit.records.errors import InputError
from snugfit.records.run import Run
from snugfit.watch.job.signals import die_of
from snugfit.watch.run import watch

EXAMPLES = """\
examples:
  snugfit run -- python train.py --epochs 10
  snugfit run --html run.html -- torchrun --nproc-per-node 4 train.py
  snugfit run --need 10GiB --wait 2h -- Rscript train.R"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "snugfit run [--report FILE.json] [--html FILE] [--need SIZE [--wait TIME]] "
        "-- COMMAND [ARG]..."
    )
    parser.add_argument(
        "--report", type=Path, metavar="FILE.json", help="write the verdict and samples as JSON"
    )
    options.add_html(parser)
    parser.add_argument(
        "--need", type=options.size, metavar="SIZE", help="run on one card with this much free"
    )
    parser.add_argument(
        "--wait",
        type=options.duration,
        default="1h",
        metavar="TIME",
        help="how long --need waits, such as 90s, 30m or 2h (default: 1h)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise InputError("Name a command, as in `snugfit run -- python train.py`.")
    _check_reports(args.report, args.html)
    _fill_closed_streams()
    result = watch(command, _say, args.need, args.wait)
    _try("write the report", _write_json, result, args.report)
    _try("write the page", _write_page, result, args.html)
    _try("show the verdict", _show, result)
    if result.signal:
        die_of(result.signal)
    return result.exit_code


def _check_reports(report: Path | None, page: Path | None) -> None:
    """Now, rather than after a week of training."""
    if report and page and report.resolve() == page.resolve():
        raise InputError("--report and --html name the same file. Give each its own.")
    if report and report.is_file():
        with report.open("rb") as file:
            if not b'{"gpu_use": '.startswith(file.read(12)):
                raise InputError(
                    f"{str(report)!r} is not an earlier report, and would be overwritten. "
                    "Name another file."
                )
    for path in filter(None, (report, page)):
        is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
        if path.is_dir() or not path.parent.is_dir() or not is_writable:
            raise InputError(f"Can't write {str(path)!r}. Name a file in a folder of yours.")


def _fill_closed_streams() -> None:
    """Or our own pipes would take their numbers."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


def _try(task: str, action: Callable[..., None], *arguments: object) -> None:
    """Whatever goes wrong now, the exit status stays the job's."""
    try:
        action(*arguments)
    except Exception as error:
        _say(f"Could not {task}: {error}")


def _write_json(result: Run, path: Path | None) -> None:
    if path:
        from snugfit.report.run import run_json

        path.write_text(run_json(result) + "\n", encoding="utf-8")


def _write_page(result: Run, path: Path | None) -> None:
    if path:
        from snugfit.report.html import write_page
        from snugfit.report.run import run_page

        write_page(path, run_page(result))


def _show(result: Run) -> None:
    from snugfit.report.run import run_view
    from snugfit.report.terminal import show

    show(run_view(result), stderr=True)


def _say(words: str) -> None:
    from snugfit.report.terminal import plain

    with suppress(OSError):
        os.write(2, f"{plain(f'snugfit: {words}')}\n".encode())
