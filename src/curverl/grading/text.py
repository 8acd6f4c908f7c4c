"""The `exact` and `choice` graders, which compare text in place."""

from concurrent.futures import Future

from curverl.errors import UserError
from curverl.grading import choices
from curverl.grading.formats import AnswerFormat
from curverl.grading.golds import marked
from curverl.grading.grader import Submission, Verdict, finished


class ExactGrader:
    """The answer is the gold or one of its alternatives, but for white space at either end."""

    name, fingerprint, reads = "exact", "exact", ()

    def __init__(self, form: AnswerFormat, raw_gold: bool) -> None:
        self._form, self._is_raw = form, raw_gold

    def submit(self, submission: Submission) -> Future[Verdict]:
        gold, answer = submission.gold, self._form.extract(submission.completion, submission.thought_opened)
        golds = map(str, gold if isinstance(gold, list) else [gold]) if self._is_raw else marked(gold)
        return finished(Verdict(float(answer in {text.strip() for text in golds})))

    def close(self) -> None:
        pass


class ChoiceGrader:
    """The answer names the gold's letter, and no other choice."""

    name, fingerprint, reads = "choice", "choice", ("row",)

    def __init__(self, form: AnswerFormat) -> None:
        self._form = form

    def submit(self, submission: Submission) -> Future[Verdict]:
        options = choices.of_row(submission.row or {})
        try:
            (gold,) = choices.gold_letters([submission.gold], [options])
        except choices.Unreadable as error:
            raise UserError(f"--grader choice: {error}") from None
        answer = self._form.extract(submission.completion, submission.thought_opened)
        return finished(Verdict(float(answer is not None and choices.chosen(answer, options) == gold)))

    def close(self) -> None:
        pass
