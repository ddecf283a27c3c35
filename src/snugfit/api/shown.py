"""Results that show themselves: as a report in a notebook, and as text when printed."""

from snugfit.records.diagnosis import Diagnosis


class Explanation(Diagnosis):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Diagnosis) and vars(self) == vars(other)

    __hash__ = Diagnosis.__hash__

    def __str__(self) -> str:
        from snugfit.report.diagnosis import diagnosis_view
        from snugfit.report.terminal import as_text

        return as_text(diagnosis_view(self))

    def _repr_html_(self) -> str:
        from snugfit.report.html import diagnosis_page, in_frame

        return in_frame(diagnosis_page(self))
