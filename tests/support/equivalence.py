"""How far the fast paths are from the plain ones, on any device. The tests and `benchmarks.gpu` assert on it."""

import torch

from curverl.learner.batch import Completion, Objective, Sequences
from curverl.learner.loss import PolicyGradient
from curverl.learner.passes import Passes
from curverl.models import fusion
from curverl.models.hardware import DTYPES, choose_budgets
from curverl.models.network import Network
from curverl.rollouts.engine import Request, SamplingParams
from curverl.rollouts.local.engine import LocalEngine
from tests.support import plain, tiny

REQUESTS = [Request(list(range(5, 5 + length)), (0, slot), range(5)) for slot, length in enumerate((11, 1, 4, 20))]


def network_for(family, device="cpu", precision="fp32", lora_rank=0, changes=None, compile="off"):
    """Weights large enough that every part of the model matters, and few enough tokens that rollouts end."""
    model = tiny.model(family, vocab_size=40, initializer_range=0.2, **changes or {}).to(device)
    if lora_rank:
        from curverl.models.adapters import new_adapter

        model = new_adapter(model, "base", lora_rank, lora_rank, 0)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.2)
    network = Network(model, tiny.tokenizer("Ad 1230,thenak7wy.Wislf?bcgjmopqruvxz_"), DTYPES[precision])
    fusion.choose(network, compile, 0)
    return network


def engine_for(*arguments, budget=None, **options):
    network = network_for(*arguments, **options)
    return LocalEngine(network, choose_budgets(network, sampling=budget)[0])


def passes_for(*arguments, budget=None, **options):
    network = network_for(*arguments, **options)
    return Passes(network, choose_budgets(network, training=budget)[1])


def sample(engine, params, requests=REQUESTS):
    return sorted(engine.generate(requests, params), key=lambda rollout: (rollout.request, rollout.index))


@torch.no_grad()
def sampler_gap(engine, new_tokens=24):
    """The mean gap between the sampler's log-probabilities and the stock forward pass's."""
    rollouts = sample(engine, SamplingParams(new_tokens, temperature=0.8))
    stock = plain.padded_logprobs(
        engine.network.policy, [(REQUESTS[r.request].prompt, r.tokens) for r in rollouts], 0.8
    )
    ours = torch.tensor([logprob for rollout in rollouts for logprob in rollout.logprobs])
    return float((ours - torch.cat([logp for logp, _ in stock]).cpu()).abs().mean())


def gradient_gap(passes, kl=0.0, entropy_bonus=0.0, longest=30, denominator=50):
    """The relative distance from the gradient of the plain formula on a padded batch."""
    random, device = torch.Generator().manual_seed(0), passes.network.device
    groups = [Sequences(request.prompt, []) for request in REQUESTS]
    for group in groups:
        for count, length in (1, 1), (2, 7), (1, longest):
            tokens = torch.randint(40, (length,), generator=random).tolist()
            reference = -3 - torch.rand(length, generator=random).to(device) if kl else None
            group.completions.append(Completion(tokens, float(torch.randn((), generator=random)), count, (), reference))
    passes.run(groups, 0.8, Objective(PolicyGradient(kl, entropy_bonus), denominator))
    ours, loss = plain.gradients(passes.network.policy), 0
    members = [(group.prompt, completion) for group in groups for completion in group.completions]
    stock = plain.padded_logprobs(passes.network.policy, [(prompt, c.tokens) for prompt, c in members], 0.8)
    for (_, completion), (logp, all_logp) in zip(members, stock, strict=True):
        loss -= completion.count * (
            completion.advantage * logp.sum() - entropy_bonus * (all_logp.exp() * all_logp).sum()
        )
        if kl:
            ratio = completion.reference_logprobs - logp
            loss += completion.count * kl * (ratio.exp() - ratio - 1).sum()
    (loss / denominator).backward()
    expected = plain.gradients(passes.network.policy)
    return float((ours - expected).norm() / expected.norm())
