"""Which jobs `snugfit plan` and `snugfit fit` take. Nothing else suggests either for a log."""

from snugfit.causes.case import Case
from snugfit.records.diagnosis import Fix
from snugfit.records.heap import Kind
from snugfit.records.incident import Sign

_PLANNED = ("pytorch", "tensorflow", "jax")
_FITTED = ("pytorch", "tensorflow")
_OWN_ENGINES = ("DeepSpeed", "Megatron", "verl")  # They manage memory with kernels of their own.
_OLD_VERSIONS = ("tf1",)
_OTHER_DEVICES = ("mps", "xpu", "dml", "hbm", "DmlAllocator")


def snugfit_fit(case: Case) -> Fix | None:
    if not _takes(case, _FITTED):
        return None
    is_a_training_step = case.trains is not False and case.purpose is not Kind.WEIGHTS
    if case.incident.framework != "pytorch" and not (is_a_training_step and _runs_as_a_graph(case)):
        return None
    return Fix(
        f"`snugfit fit {_job(case)}` tries to run it in this memory, and says what it changes."
    )


def snugfit_plan(case: Case) -> Fix | None:
    if not _takes(case, _PLANNED):
        return None
    may_be_old = case.incident.framework == "tensorflow" and case.incident.dialect != "keras3"
    needs = ", with TensorFlow 2.10 or later" if may_be_old else ""
    return Fix(
        f"Run `snugfit plan --gpu NAME {_job(case)}`{needs}. It "
        "shows what a step's memory is made of, and needs no new log."
    )


def _takes(case: Case, frameworks: tuple[str, ...]) -> bool:
    """Both need a job of the user's own, on Linux with an NVIDIA card."""
    incident = case.incident
    if incident.is_prediction or incident.framework not in frameworks:
        return False
    is_known = bool(incident.frames or incident.dialect)  # A bare dump may be from any program.
    is_served = not case.on_windows and Sign.OTHER_VENDOR not in case.signs
    is_supported = case.pool.name not in _OTHER_DEVICES and incident.dialect not in _OLD_VERSIONS
    runs_own_engine = any(one.replaces_fixes or one.name in _OWN_ENGINES for one in case.programs)
    return is_known and is_served and is_supported and not runs_own_engine


def _runs_as_a_graph(case: Case) -> bool:
    """`fit` needs a step under tf.function, as Keras's is. Only there do operations have scopes."""
    in_keras = case.incident.dialect == "keras3" or case.passes_through(r"/keras/.* fit$")
    return in_keras or "/" in (case.request.op or "").rstrip("/")


def _job(case: Case) -> str:
    if case.incident.language == "r":
        return "-- Rscript SCRIPT"
    return "-- COMMAND" if case.is_one_of_many_ranks or not case.has_script else "SCRIPT"
