from typing import Any

from pydantic import Field, field_validator

from curverl.grading.formats import INSTRUCTION
from curverl.grading.settings import GraderSettings
from curverl.jsonl import Row
from curverl.settings import Settings, Source, Texts


class ColumnSettings(Settings):
    problem_column: str | None = None
    """The column of the problem's text or chat; a.b reaches inside a column. Default: found by name."""
    gold_column: str | None = None
    """The column of the right answer. Default: found by name."""
    raw_gold: bool = False
    """Hand your own grader each gold exactly as stored."""
    prompt_template: str | None = None
    """Makes the problem from several columns, such as '{Body} {Question}'."""
    split: str | None = None
    """Of a hub data set or a folder. Default: train for training, test for evaluation."""
    limit: int | None = Field(None, ge=1)
    """Use only the first this many problems."""


class PromptSettings(Settings):
    instruction: str = INSTRUCTION
    """A line after each problem that lacks it; '' for none. Unless you give one, it asks for the --answer-format."""
    system_prompt: str = ""
    """A system message, for chats that have none."""
    chat_options: Row = Field(default_factory=dict)
    """For the chat template, such as enable_thinking=false."""
    response_prefix: str = ""
    """Text that starts every response. It is graded but not trained on."""
    stop: Texts = ()
    """Text that ends a response. May be repeated."""


class TaskSettings(GraderSettings, PromptSettings, ColumnSettings):
    """One of a recipe's [[tasks]], or what the flags say of their one task, which has no name."""

    name: str = Field("", pattern=r"^[\w.-]*$")
    data: Source = ""
    weight: float = Field(1.0, gt=0)
    eval_data: Source | None = None

    def label(self, key: str) -> str:
        """How fingerprints and messages tell this task's setting from another's."""
        return f"[[tasks]] {self.name}: {key}" if self.name else key


_SHARED = {*GraderSettings.model_fields, *PromptSettings.model_fields, *ColumnSettings.model_fields}


class MixtureSettings(Settings):
    tasks: tuple[Row, ...] = ()
    """Tables of `name`, `data`, `weight`, `eval_data`, and any data, prompt or grader key that is to differ."""

    @field_validator("tasks")
    @classmethod
    def _checked(cls, tables: tuple[Row, ...]) -> tuple[Row, ...]:
        tasks = []
        for number, table in enumerate(tables, 1):
            try:
                tasks.append(task := TaskSettings.load(table))
            except ValueError as error:
                raise ValueError(f"in table {number}, {str(error).removeprefix('--')}") from None
            if not (task.name and task.data) or task.name in [other.name for other in tasks[:-1]]:
                raise ValueError(f"table {number} needs `data`, and a `name` that no other has")
        return tuple(task.model_dump(mode="json", exclude_unset=True, exclude_none=True) for task in tasks)

    def task_settings(self) -> list[TaskSettings]:
        """That of `--data`, if it is given, and then each table's on top of the flags."""
        shared: dict[str, Any] = self.model_dump(include=_SHARED)
        data = getattr(self, "data", "")
        own = [{"data": data} if isinstance(data, str) else {}] if data else []
        return [TaskSettings.load(shared | table) for table in (*own, *self.tasks)]
