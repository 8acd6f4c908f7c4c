"""vLLM's side of `benchmarks.sampling`, for its own interpreter. It reads the job on standard input."""

import json
import sys
import time

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    job = json.load(sys.stdin)
    prompts, new_tokens = [{"prompt_token_ids": prompt} for prompt in job["prompts"]], job["new_tokens"]
    engine = LLM(
        job["model"], dtype=job["dtype"], enforce_eager=job["is_eager"], generation_config="vllm",
        max_model_len=max(map(len, job["prompts"])) + new_tokens,
    )  # fmt: skip

    def sample(tokens):
        engine.reset_prefix_cache()  # as after new weights
        start = time.perf_counter()
        outputs = engine.generate(prompts, SamplingParams(n=job["rollouts"], max_tokens=tokens, logprobs=0))
        return time.perf_counter() - start, sum(len(one.token_ids) for output in outputs for one in output.outputs)

    sample(8)
    runs = [sample(new_tokens) for _ in range(job["repeats"])]
    with open(job["out"], "w") as out:
        json.dump(runs, out)
