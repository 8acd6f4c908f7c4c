"""`Estimator.step` against a plain loop over groups, and its growth to 1,000,000 rows."""

from collections import Counter, defaultdict, deque

import numpy as np

from benchmarks.common import fastest, timed
from curverl import Estimator
from curverl.training.kernel import Kernel
from tests.support.curricula import Drawing


class PlainCurveRL:
    """The published rule, one group at a time."""

    def __init__(self, window):
        self.window = deque(maxlen=window)

    def step(self, rewards, groups):
        members = defaultdict(list)
        for reward, group in zip(rewards, groups, strict=True):
            members[group].append(reward)
        rates = {group: sum(own) / len(own) for group, own in members.items()}
        size, inner = max(map(len, members.values())), [rate for rate in rates.values() if 0 < rate < 1]
        reference = [rate for step in self.window for rate in step] or inner
        counts, weights = Counter(min(int(rate * (size + 1)), size) for rate in reference), {}
        for group, rate in rates.items():
            place = min(int(rate * (size + 1)), size)
            weights[group] = counts[place] and counts[place] / sum(counts[lower] for lower in range(place + 1))
        self.window.append(inner)
        return [weights[group] * (reward - rates[group]) for reward, group in zip(rewards, groups, strict=True)]


def seconds(estimator, prompts):
    random = np.random.default_rng(0)
    rewards = (random.random((prompts, 8)) < random.random((prompts, 1))).ravel().astype(float)
    groups = np.repeat(np.arange(prompts), 8)
    if isinstance(estimator, PlainCurveRL):
        rewards, groups = rewards.tolist(), groups.tolist()
    for _ in range(10):
        estimator.step(rewards, groups)
    return fastest(lambda: estimator.step(rewards, groups), 200 if prompts < 1000 else 5)


def choosing_prompts(count=53_000):
    random = np.random.default_rng(0)
    embeddings, rewards = random.standard_normal((count, 576), dtype=np.float32), random.random((256, 8)) < 0.3
    building, kernel = timed(lambda: Kernel.of_embeddings(embeddings, 0))
    curriculum = Drawing(Estimator(), count, prompt_sampling=True, kernel=kernel)
    step = fastest(lambda: curriculum.advance(curriculum.draw(256), rewards), 10)
    print(
        f"{count} prompts: the kernel takes {building:.1f} s to build, and prompt sampling {1000 * step:.0f} ms a step"
    )


if __name__ == "__main__":
    choosing_prompts()
    plain = seconds(PlainCurveRL(10), 256)
    for reference in "histogram", "kde", "streaming":
        small, medium, large = (seconds(Estimator(reference=reference), prompts) for prompts in (256, 12_500, 125_000))
        print(
            f"{reference:10} 256 x 8: {1000 * small:.2f} ms, {plain / small:.1f}x the plain loop; "
            f"1,000,000 rows: {1000 * large:.0f} ms, {large / medium:.1f}x the time of 100,000"
        )
