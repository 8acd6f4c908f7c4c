"""Rows are laid out as lm-evaluation-harness 0.4.13 and verl 0.9.1 write them."""

import json

import pytest

from tests.helpers import write_lines

NAME = "samples_my_sums_2026-01-02T03-04-05.678901.jsonl"
SYSTEM = "system\nYou add small numbers, and say only their sum.\nuser"
EXACT = "--grader", "exact"


def harness(responses, verdicts=None, temperature=0.5, shots=""):
    return [
        {
            "doc_id": doc, "doc": {"Question": f"{doc}+1?", "level": doc}, "target": f"Add. #### {doc + 1}",
            "arguments": {"gen_args_0": {"arg_0": f"{shots}Q: {doc}+1?", "arg_1": {"temperature": temperature}}},
            "resps": [own], "filtered_resps": own[:1], "filter": name, "metrics": ["exact_match"],
            "doc_hash": str(doc), "exact_match": values[doc],
        }
        for name, values in (verdicts or {"strict": [0, 0], "loose": [1, 0]}).items()
        for doc, own in enumerate(responses)
    ]  # fmt: skip


def verl(outputs, step=0, **more):
    return [
        {"input": f"{SYSTEM}\n{p}+1?\nassistant\n", "output": text, "gts": str(p + 1), "score": -1.0, "step": step}
        | {"reward": -1.0, "acc": text == "1", "uid": f"{step}f{p}_{i}_0"} | more
        for p, own in enumerate(outputs)
        for i, text in enumerate(own)
    ]  # fmt: skip


@pytest.fixture
def score(cli, tmp_path):
    def run(rows, *more):
        code, out, err = cli("score", write_lines(tmp_path / NAME, rows), "--json", *more)
        return {name: figure["value"] for name, figure in json.loads(out).items()} if code == 0 else err

    return run


def test_repeats_are_samples_and_filters_are_not(score):
    rows = harness([["1", "7", "1"], ["7", "7", "2"]])
    result = score(rows, *EXACT)
    assert (result["pass@1"], result["pass@3"], result["majority@3"], "pass@4" in result) == (0.5, 1, 0.5, False)
    assert score([{k: v for k, v in row.items() if k not in ("filter", "metrics")} for row in rows], *EXACT) == result
    assert "one verdict for all 3 repeats" in score(rows, "--stored-rewards")


def test_the_harnesss_verdicts_are_taken_by_metric_and_filter(score, cli, tmp_path):
    rows = harness([["It is 1"], ["It is 7"]])
    assert score(rows, "--stored-rewards")["pass@1"] == 0
    assert "also has the verdicts exact_match,loose" in cli("score", tmp_path, "--stored-rewards").err
    result = score(rows, "--reward-column", "exact_match,loose")
    assert (result["pass@1"], result["majority@1"]) == (0.5, 0.5)
    assert "exact_match,strict or exact_match,loose" in score(rows, "--reward-column", "exact_match,lose")
    assert "one of exact_match" in score(rows, "--reward-column", "acc")


def test_log_likelihoods_are_not_graded_as_text(score):
    rows = [
        row | {"resps": [[["-1.5", "False"]], [["-0.2", "True"]]], "metrics": ["acc"], "acc": row["exact_match"]}
        for row in harness([["a"], ["b"]], {"none": [1, 0]})
    ]
    assert "scored by log-likelihood" in score(rows)
    assert "scored by log-likelihood" in score([rows[0] | {"resps": [["-81.5"]], "bits_per_byte": [-81.5, 30]}])
    assert score(rows, "--stored-rewards")["pass@1"] == 0.5


def test_a_grader_of_ones_own_reads_the_doc_and_flags_choose_columns(score, tmp_path):
    (tmp_path / "g.py").write_text("def r(completion, gold, row):\n    return row['level'] == 1\n")
    rows = harness([["0"], ["1"]])
    assert score(rows, "--grader", f"{tmp_path}/g.py:r", "--grader-workers", "1")["pass@1"] == 0.5
    assert score(rows, *EXACT, "--gold-column", "doc.level")["pass@1"] == 1


def test_harness_folders_pair_by_task_and_warn_of_other_prompts_and_sampling(cli, tmp_path):
    for side, day, rows in ("a", "02", harness([["1"], ["7"]])), ("b", "09", harness([["1"], ["2"]], None, 1, "Hi ")):
        (tmp_path / side).mkdir()
        for task in "my", "other":
            write_lines(tmp_path / side / NAME.replace("my", task).replace("02T", f"{day}T"), rows)
    _, out, err = cli("diff", tmp_path / "a", tmp_path / "b", "--json", *EXACT)
    assert json.loads(out)["benchmarks"]["other_sums"]["pass@1"]["value"] == 0.5
    assert all(part in err for part in ("2 of the prompts differ", "generation_kwargs was {'temperature': 0.5}"))


def test_a_verl_dump_is_graded_or_taken_by_its_accuracy(score):
    rows = verl([["1", "7"], ["2", "2"]])
    assert (score(rows, *EXACT)["pass@1"], score(rows, "--stored-rewards")["pass@1"]) == (0.75, 0.25)
    assert "a reward in [0, 1], not '-1.0'" in score(rows, "--reward-column", "score")
    assert "did you mean 'acc'" in score(rows, "--reward-column", "ac")
    assert "each step's file apart" in score(rows + verl([["1"]], step=5), *EXACT)


def test_only_an_agents_last_turn_is_a_sample_and_padding_is_none(score):
    first, other = verl([["a tool call", "7"]])
    rows = [first, first | {"input": "more", "output": "1", "uid": "0f0_0_1"}, other, other | {"uid": "pad1_0_0"}]
    result = score(rows, *EXACT)
    assert (result["pass@1"], result["pass@2"], "pass@3" in result) == (0.5, 1, False)


def test_copies_of_a_prompt_are_told_apart_by_uid(score):
    rows = verl([["1", "1"], ["7", "7"]], input="What does the image show?")
    assert "choose --id-column" in score(rows, *EXACT)
    assert score(rows, *EXACT, "--id-column", "uid")["pass@2"] == 0.5


def test_a_thought_that_the_prompt_opens_must_be_closed(score):
    assert score(verl([["1", "7</think>1"]], input="0+1?<think>\n"), *EXACT)["pass@1"] == 0.5


def test_two_verl_steps_pair_by_prompt(cli, tmp_path):
    old = write_lines(tmp_path / "0.jsonl", verl([["7", "7"], ["2", "2"]]))
    new = write_lines(tmp_path / "10.jsonl", verl([["1", "7"], ["2", "2"]], step=10)[::-1])
    assert "0/2 to 1/2   '0+1? assistant'" in cli("diff", old, new, *EXACT).out
