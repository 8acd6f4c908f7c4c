"""The plain computations that the fast paths are compared with, in benchmarks and in tests."""

import torch


def padded_logprobs(model, pairs, temperature=1.0):
    """From one padded batch of (prompt, completion) pairs: each one's log-probabilities, of its tokens and of all."""
    rows = [torch.tensor([*prompt, *completion]) for prompt, completion in pairs]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(model.device)
    logits = model(input_ids=tokens.clamp_min(0), attention_mask=(tokens >= 0).long(), use_cache=False).logits
    results = []
    for row, (prompt, completion) in enumerate(pairs):
        end = len(prompt) + len(completion)
        logp = (logits[row, len(prompt) - 1 : end - 1].float() / temperature).log_softmax(-1)
        results.append((logp.gather(1, tokens[row, len(prompt) : end, None])[:, 0], logp))
    return results


def gradients(model):
    """As one vector, after which the model has none."""
    flat = torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters() if p.requires_grad]
    )
    model.zero_grad()
    return flat


def generate(model, prompts, new_tokens, **sampling):
    """Batched `model.generate`, left-padded. Returns each completion up to and with its end token."""
    rows = [torch.tensor(prompt) for prompt in prompts]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(
        model.device
    )
    output = model.generate(
        tokens.clamp_min(0), attention_mask=(tokens >= 0).long(), max_new_tokens=new_tokens, **sampling
    )
    end = model.generation_config.eos_token_id
    return [row[: row.index(end) + 1] if end in row else row for row in output[:, tokens.shape[1] :].tolist()]
