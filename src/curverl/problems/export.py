"""Problems in verl's Parquet layout."""

import json
from pathlib import Path

from curverl.errors import UserError
from curverl.files import replacing
from curverl.problems.config import PromptSettings
from curverl.problems.dataset import Dataset
from curverl.problems.prompts import messages


def write_verl(dataset: Dataset, settings: PromptSettings, path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    if path.suffix != ".parquet" or path.resolve() == Path(dataset.source).resolve():
        raise UserError(f"--to-verl {path}: name a .parquet file other than the one being read")
    golds = [problem.gold for problem in dataset.problems]
    if any(isinstance(gold, list) for gold in golds):  # A Parquet column has one type.
        golds = [gold if isinstance(gold, list) else [gold] for gold in golds]
    if any(not isinstance(item, str) for gold in golds for item in (gold if isinstance(gold, list) else [gold])):
        golds = [json.dumps(problem.gold, default=str) for problem in dataset.problems]
    name = dataset.name
    rows = [
        {
            "data_source": name,
            "prompt": messages(problem, settings),
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": gold},
            "extra_info": {"index": problem.id},
        }
        for problem, gold in zip(dataset.problems, golds, strict=True)
    ]
    with replacing(path) as partial:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), partial)
