"""Continuous batching over a paged cache: which rollouts run, which are set aside, and which have ended."""

from collections import Counter, deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from curverl.models import patches
from curverl.models.network import Network
from curverl.ops.native.attention import BLOCK
from curverl.rollouts.engine import Request, Rollout, SamplingParams, longest_first
from curverl.rollouts.local.cache import AttentionKind, PagedCache
from curverl.rollouts.local.decoder import Decoder
from curverl.rollouts.local.limits import CPU_LIMITS, BatchLimits
from curverl.rollouts.local.prefill import Stretch, prefill
from curverl.rollouts.local.rows import HELD, LENGTH, WATCHED, Job, Rows
from curverl.rollouts.local.sampler import Sampler
from curverl.rollouts.stopping import StopCriteria

# A rollout is let in only if every row can then grow by this share of the tokens that must be computed for it,
# and by the least headroom. Otherwise a full cache would compute the same rollout and drop it again, over and over.
_HEADROOM_SHARE, _LEAST_HEADROOM = 1 / 8, 16


@dataclass(frozen=True)
class Scheduler:
    network: Network
    stopping: StopCriteria
    token_budget: int  # bounds the cached tokens, but one rollout always runs
    limits: BatchLimits = CPU_LIMITS

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> Generator[Rollout, None, None]:
        if not any(request.rollouts for request in requests):
            return
        with closing(Batch(self, requests, params)) as batch:
            faster = patches.for_sampling(self.network, batch.most_rows)
            try:
                while not batch.is_done:
                    ended: list[Rollout] = []
                    # The caller runs outside this block, and so sees the stock model.
                    with self.network.own_attention(), patches.applied(faster), torch.inference_mode():
                        while not ended:
                            ended = batch.advance()
                    yield from ended
            finally:
                faster.clear()  # An error's traceback keeps this frame.


class Batch:
    """The state of one `generate` call."""

    def __init__(self, scheduler: Scheduler, requests: Sequence[Request], params: SamplingParams) -> None:
        self.network, self.stopping, self.limits = scheduler.network, scheduler.stopping, scheduler.limits
        self.requests, self.params = requests, params
        self.sampler = Sampler(params, self.network.vocabulary, self.network.is_native)
        self.unstarted = deque((r, i) for r in longest_first(requests) for i in requests[r].rollouts)
        self.waiting: deque[Job] = deque()  # those set aside, oldest first, and then the next to start
        self.prefixes: dict[int, Stretch] = {}
        self.running: Counter[int] = Counter()  # rows by request

        block, rollouts = self.limits.block, len(self.unstarted)
        prefix_tokens = sorted((len(request.prompt) - 1 for request in requests if request.rollouts), reverse=True)
        row_blocks, *prefix_blocks = (-(-tokens // block) for tokens in (params.max_new_tokens, *prefix_tokens))
        self.most_rows = max(min(self.limits.max_rows, rollouts, scheduler.token_budget // block), 1)
        # Twice what whole groups need, since a group's slowest rollout keeps its prefix.
        prefixes = min(self.most_rows, 2 * -(-self.most_rows * len(prefix_blocks) // rollouts))
        self.budget = min(scheduler.token_budget // block, self.most_rows * row_blocks + sum(prefix_blocks[:prefixes]))
        on_cpu: AttentionKind = "native" if self.network.is_native and block == BLOCK else "torch"
        blocks = max(self.budget, prefix_blocks[0] + row_blocks)
        self.cache = PagedCache(blocks, block, "triton" if self.limits.triton else on_cpu)
        self.rows = Rows(self.cache, self.most_rows, prefix_tokens[0], params.max_new_tokens)
        self.decoder = Decoder(self.network, self.sampler, self.rows, self.limits, self.most_rows)
        self.end_tokens = np.isin(np.arange(self.network.vocabulary), list(self.stopping.end_tokens))
        self.tail_tokens = self.stopping.tail_tokens(params)
        self._burst: tuple[Tensor, Tensor] | None = None  # under way on the device

    @property
    def is_done(self) -> bool:
        return not (self.rows.jobs or self.waiting or self.unstarted)

    def close(self) -> None:
        self.decoder.close()
        self.cache.close()

    def advance(self) -> list[Rollout]:
        """Take in a burst, and start the next. A GPU works on that while the rollouts that ended are graded."""
        ended = self.take(*self._burst) if self._burst else []
        if not self.is_done:
            self.schedule()
            self._burst = self.decoder.burst()
        return ended

    def schedule(self) -> None:
        """Settle which rollouts run the next burst, and get their blocks ready."""
        stretches = self._admit()
        self._make_room()
        self.rows.grow(self.rows.wanted(self.limits.burst))
        self.cache.clear_new()
        prefill(self.network, self.cache, stretches, self.limits.prefill_tokens)

    def take(self, *burst: Tensor) -> list[Rollout]:
        """Extend every row by one burst of tokens, and return the rollouts that ended."""
        rows, params = self.rows, self.params
        tokens_RT, figures_RT2 = (x.cpu().numpy() for x in burst)
        length_RT = rows.append(tokens_RT, figures_RT2)
        closers_RT = self.stopping.closers(tokens_RT, params, self.network.vocabulary)
        watched_RT = np.maximum.accumulate(
            np.where(closers_RT, length_RT + self.tail_tokens - 1, rows[WATCHED][:, None]), 1
        )
        rows[WATCHED][:] = watched_RT[:, -1]
        may_end_RT = self.end_tokens[tokens_RT] | (length_RT <= watched_RT) | (length_RT == params.max_new_tokens)
        goes_on_R = np.ones(len(rows), bool)
        for row, length in zip(may_end_RT.nonzero()[0].tolist(), length_RT[may_end_RT].tolist(), strict=True):
            if goes_on_R[row]:
                rollout = rows.rollout(row, length)
                goes_on_R[row] = not self.stopping.close(rollout, self.requests[rollout.request].prompt, params)
        return [] if goes_on_R.all() else [job.rollout for job in self._keep(goes_on_R)]

    def _admit(self) -> list[Stretch]:
        """Start waiting rollouts, in order, while there is room. Returns what the cache must be filled with."""
        rows, stretches = self.rows, []
        wanted: dict[int, int] = {}  # the blocks that all rows need to grow by the last headroom
        job = self._next()
        self._drop_prefixes(job.rollout.request if job else None)
        while job and len(rows) < self.most_rows:
            number, tokens = job.rollout.request, job.rollout.tokens
            prompt = self.requests[number].prompt
            prefix_tokens = 0 if number in self.prefixes else len(prompt) - 1
            headroom = max(int((prefix_tokens + len(tokens)) * _HEADROOM_SHARE), _LEAST_HEADROOM, self.limits.burst)
            own_blocks = rows.blocks_for(min(len(tokens) + headroom, rows.new_tokens))
            needed = rows.blocks_for(prefix_tokens) + own_blocks
            if headroom not in wanted:
                wanted = {headroom: int(rows.wanted(headroom).sum())}
            if rows.jobs and self.cache.used + needed + wanted[headroom] > self.budget:
                break
            wanted[headroom] += own_blocks - rows.blocks_for(len(tokens))
            if number not in self.prefixes:
                self.prefixes[number] = Stretch(prompt[:-1], self.cache.take(rows.blocks_for(prefix_tokens)))
                stretches.append(self.prefixes[number])
            # Running rows have histories from 0 up. New rollouts of one prompt share theirs; resumed ones do not.
            history = -1 - (len(self.requests) + len(rows) if tokens else number)
            stretches.append(rows.add(self.waiting.popleft(), prompt, self.prefixes[number], history, self.tail_tokens))
            self.decoder.note_added(prompt, tokens)
            self.running[number] += 1
            job = self._next()
        return stretches

    def _next(self) -> Job | None:
        if self.unstarted and not self.waiting:
            number, index = self.unstarted.popleft()
            self.waiting.append(Job(Rollout(number, index), self.sampler.stream(self.requests[number], index)))
        return self.waiting[0] if self.waiting else None

    def _make_room(self) -> None:
        """Set the newest rollouts aside, until the others can run a burst. None was just admitted in that case."""
        rows = self.rows
        while (lack := self.cache.used + (wanted := rows.wanted(self.limits.burst)).sum() - self.budget) > 0:
            if self._drop_prefixes(None):
                continue
            if len(rows) == 1:
                return
            # As many as it takes, but those of one prompt at most, since its prefix may then go too.
            first, freed, number = len(rows), 0, rows.jobs[-1].rollout.request
            while first > 1 and freed < lack and rows.jobs[first - 1].rollout.request == number:
                first -= 1
                freed += rows[HELD][first] + wanted[first]
                rows.rollout(first, rows[LENGTH][first])
            self.waiting.extendleft(reversed(self._keep(np.arange(len(rows)) < first)))

    def _keep(self, kept_R: np.ndarray) -> list[Job]:
        gone = self.rows.keep(kept_R)
        self.decoder.note_kept(kept_R)
        self.running -= Counter(job.rollout.request for job in gone)
        return gone

    def _drop_prefixes(self, spared: int | None) -> bool:
        """Free those that no row reads, but for one that is about to be. Returns whether there were any."""
        idle = self.prefixes.keys() - self.running.keys() - {spared}
        for number in idle:
            self.cache.give_back(self.prefixes.pop(number).blocks)
        return bool(idle)
