from tests.helpers import run_with_vllm


def test_training_through_real_vllm(tmp_path):
    """vLLM contacts outside addresses, so it runs where there are none, and the trainer with it."""
    assert "checked: LoRA, full, a missed tensor, a death" in run_with_vllm("tests.rollouts.in_vllm", tmp_path)
