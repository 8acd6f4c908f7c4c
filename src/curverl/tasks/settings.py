from pydantic import Field

from curverl.jsonl import Row
from curverl.settings import Settings, Texts

INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."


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
    """A line after each problem that does not ask for a box yet. A chat gets only a line of your own. '' for none."""
    system_prompt: str = ""
    """A system message, for chats that have none."""
    chat_options: Row = Field(default_factory=dict)
    """For the chat template, such as enable_thinking=false."""
    response_prefix: str = ""
    """Text that starts every response. It is graded but not trained on."""
    stop: Texts = ()
    """Text that ends a response. May be repeated."""
