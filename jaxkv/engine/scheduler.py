"""Continuous batching: runs any number of requests, first come first served, through a fixed-size batch."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxkv.decode import MAX_LENGTH, NOT_FINITE, RUNNING, STOPPED
from jaxkv.engine.host_state import enable_features
from jaxkv.engine.logprobs import TokenLogprob
from jaxkv.engine.model_runner import ModelRunner, PrefillPlan
from jaxkv.engine.prefix_cache import Prefix, count_common_tokens, get_min_slot_count
from jaxkv.engine.requests import Request
from jaxkv.engine.sequence_allocator import MIN_PREFIX_LENGTH, SequenceAllocator

type FinishReason = Literal["stop", "length", "error", "abort"]

_FINISH_REASONS: dict[int, FinishReason | None] = {
    RUNNING: None,
    STOPPED: "stop",
    MAX_LENGTH: "length",
    NOT_FINITE: "error",
}
_MAX_DECODE_STEPS, _MULTIHOST_DECODE_STEPS = 256, 16


class TokenUpdate(NamedTuple):
    request_id: int
    tokens: list[int]  # generated since the request's last update
    finish_reason: FinishReason | None
    logprobs: Sequence[TokenLogprob] = ()  # one for each of `tokens`, if they were requested


@dataclasses.dataclass
class _Task:
    request_id: int
    request: Request
    is_retry: bool = False
    is_prefilled: bool = False  # the request is then decoded or scored
    awaits_prefix: bool = False
    # The sequence is copied at this length, before ring buffers or recurrent states lose that prefix.
    save_length: int = 0
    saved_prompt: Prefix | None = None  # from an earlier request with the same prompt
    scored_tokens: list[TokenLogprob] = dataclasses.field(default_factory=list)

    @property
    def prefill_tokens(self) -> np.ndarray:
        return self.request.prompt[:-1]  # decoding or scoring starts with the last token

    @property
    def reusable_tokens(self) -> np.ndarray:
        return self.prefill_tokens[:0] if self.is_retry else self.prefill_tokens


class Scheduler:
    def __init__(self, runner: ModelRunner, allocator: SequenceAllocator, saves_prompts: bool) -> None:
        """Set `saves_prompts` if each prompt extends the previous one, as in a conversation."""
        self.runner, self.allocator = runner, allocator
        self.waiting_requests = collections.OrderedDict[int, _Task]()  # by request id
        self.running_requests: dict[int, _Task] = {}  # by batch index
        self._saves_prompts = saves_prompts
        self._arrivals: list[_Task] = []
        self._common_prefix: Prefix | None = None
        self._prefill_plan, self._score_chunk_size = PrefillPlan(), 0
        self._seconds_per_step: float | None = None

    def add_request(self, request_id: int, request: Request) -> None:
        self.waiting_requests[request_id] = task = _Task(request_id, request)
        self._arrivals.append(task)

    def abort(self, request_id: int) -> None:
        self.waiting_requests.pop(request_id, None)
        for batch_index, task in list(self.running_requests.items()):
            if task.request_id == request_id:
                self.runner.state.status[batch_index] = STOPPED
                del self.running_requests[batch_index]

    def step(self, max_seconds: float) -> list[TokenUpdate]:
        """Admit requests, prefill and score a bounded number of tokens, and decode for `max_seconds`."""
        runner = self.runner
        self._plan_arrivals()
        is_prefilling = self._prefill(max_seconds)
        # Requests that arrive at an idle engine start together, since a step costs about as much for all.
        if is_prefilling and not runner.state.is_running.any():
            return []
        for batch_index, task in self.running_requests.items():
            if not task.is_prefilled and not runner.get_unprefilled(self._get_prefill_ends([batch_index])):
                self._save_prompt(batch_index)
                task.is_prefilled = True
                runner.start_decoding(batch_index)
        self._score_continuations()
        initial_lengths = runner.state.lengths.copy()
        if running_count := int(runner.state.is_running.sum()):
            # While requests wait, the loop returns as soon as a sequence finishes.
            min_running = running_count if self.waiting_requests else 1
            initial_seconds = runner.stats.decode_seconds
            runner.decode(1 if is_prefilling else self._count_decode_steps(max_seconds), min_running)
            step_count = max(1, (runner.state.lengths - initial_lengths).max())
            self._seconds_per_step = (runner.stats.decode_seconds - initial_seconds) / step_count
        stats, filled_slots = runner.stats, int(runner.cached_lengths[list(self.running_requests)].sum())
        stats.filled_slots = max(stats.filled_slots, min(filled_slots, stats.cache_slots))
        return [
            self._create_update(index, initial_lengths[index])
            if task.request.continuation is None
            else self._create_score_update(index)
            for index, task in list(self.running_requests.items())
            if task.is_prefilled
        ]

    def _plan_arrivals(self) -> None:
        """Choose the chunk sizes and the sampling features, and a shared prefix to save, for new requests."""
        tasks, self._arrivals = [x for x in self._arrivals if x.request_id in self.waiting_requests], []
        if not tasks:
            return
        is_idle = not self.running_requests and len(tasks) == len(self.waiting_requests)
        self.runner.state = enable_features(self.runner.state, [x.request for x in tasks], reset=is_idle)
        prompts = [task.prefill_tokens for task in tasks]
        cached_length = self.allocator.count_cached_tokens(prompts[0])
        shared_lengths = [int(count_common_tokens(*pair)) for pair in itertools.pairwise(prompts)]
        new_lengths = np.subtract([*map(len, prompts)], [cached_length, *shared_lengths])
        # A repeated prompt needs no prefill.
        self._prefill_plan = self.runner.plan_prefill(new_lengths[new_lengths > 0].tolist())
        if lengths := [len(x.request.continuation) for x in tasks if x.request.continuation is not None]:
            self._score_chunk_size = self.runner.get_chunk_size(sum(lengths) // len(lengths), minimum=1)
        next_turn_length = min(len(prompts[0]), tasks[0].request.history_length or len(prompts[0]))
        common_length = min(shared_lengths, default=next_turn_length * self._saves_prompts)
        truncatable_length = get_min_slot_count(self.runner.layout) or MIN_PREFIX_LENGTH - 1
        if common_length > max(cached_length, truncatable_length):
            tasks[0].save_length = common_length

    def _prefill(self, max_seconds: float) -> bool:
        """Admit and prefill requests within a token budget. Returns whether any prefill remains."""
        runner, token_budget = self.runner, self.runner.backend.prefill_shape[0]
        while True:
            prerequisite = self._admit_requests()
            if not prerequisite and not runner.stats.new_tokens:
                runner.precompile_decode(list(self.running_requests), self._count_decode_steps(max_seconds))
            ends = prerequisite or self._get_prefill_ends(list(self.running_requests))
            if not (remaining := runner.get_unprefilled(ends)) or token_budget <= 0:
                return bool(remaining)
            token_budget -= runner.prefill_chunk(ends, self._prefill_plan)

    def _score_continuations(self) -> None:
        """Score the next chunk of the continuations whose contexts are cached."""
        ends = {
            batch_index: len(task.prefill_tokens) + len(task.request.continuation)
            for batch_index, task in self.running_requests.items()
            if task.is_prefilled and task.request.continuation is not None
        }
        if ends:
            for batch_index, entries in self.runner.score_chunk(ends, self._score_chunk_size).items():
                self.running_requests[batch_index].scored_tokens += entries

    def _get_prefill_ends(self, batch_indices: Sequence[int]) -> dict[int, int]:
        tasks = {i: self.running_requests[i] for i in batch_indices if self.runner.cache is not None}
        return {i: len(task.prefill_tokens) for i, task in tasks.items() if not task.is_prefilled}

    def _admit_requests(self) -> dict[int, int] | None:
        """Admit requests until one must wait. If it waits for a prefix, returns its end by batch index."""
        runner = self.runner
        while not (prerequisite := self._save_prefix()) and self.waiting_requests:
            task = next(iter(self.waiting_requests.values()))
            self.allocator.saved_prefix = task.saved_prompt or self._common_prefix
            free_indices = [i for i in range(runner.layout.batch) if i not in self.running_requests]
            if not free_indices or (prerequisite := self._find_pending_prefix(task)):
                break
            batch_index = self.allocator.allocate(free_indices, task.reusable_tokens, task.request.max_length)
            if batch_index is None:
                break
            task.saved_prompt = None
            if task.is_retry:
                runner.clear_sequence(batch_index)
            runner.load_request(batch_index, task.request)
            self.running_requests[batch_index] = self.waiting_requests.pop(task.request_id)
        return prerequisite

    def _save_prefix(self) -> dict[int, int] | None:
        """Save a sequence that has reached its `save_length`, or else return that length, by batch index."""
        for batch_index, task in self.running_requests.items():
            if task.save_length and self.runner.can_extract_prefix:
                if self.runner.cached_lengths[batch_index] < task.save_length:
                    return {batch_index: task.save_length}
                self.allocator.saved_prefix = self._common_prefix = self.runner.extract_prefix(batch_index)
                task.save_length = 0
        return None

    def _save_prompt(self, batch_index: int) -> None:
        """Copy a prompt that decoding will overwrite, for the next waiting requests that repeat it."""
        runner, request = self.runner, self.running_requests[batch_index].request
        if not runner.can_extract_prefix or request.max_length <= get_min_slot_count(runner.layout):
            return
        tasks = list(
            itertools.takewhile(
                lambda task: not task.saved_prompt and np.array_equal(task.request.prompt, request.prompt),
                self.waiting_requests.values(),
            )
        )
        if tasks and len(request.prompt) > MIN_PREFIX_LENGTH:
            prefix = runner.extract_prefix(batch_index)
            for task in tasks:
                task.saved_prompt = prefix

    def _find_pending_prefix(self, task: _Task) -> dict[int, int] | None:
        """The end of a prefix of `task` that a running request is about to compute, by batch index."""
        if not (ends := self._get_prefill_ends(list(self.running_requests))):
            return None
        common_lengths = count_common_tokens(self.runner.state.tokens, task.reusable_tokens)
        length, batch_index = max((min(end, int(common_lengths[i])), i) for i, end in ends.items())
        gain = length - self.allocator.count_cached_tokens(task.reusable_tokens)
        is_pending = int(self.runner.cached_lengths[batch_index]) < length
        task.awaits_prefix = is_pending and gain >= (1 if task.awaits_prefix else MIN_PREFIX_LENGTH)
        return {batch_index: length} if task.awaits_prefix else None

    def _count_decode_steps(self, max_seconds: float) -> int:
        if self._seconds_per_step is None:
            return 1
        if jax.process_count() > 1:  # all processes must make the same calls, whatever their clocks read
            return _MULTIHOST_DECODE_STEPS
        return int(np.clip(max_seconds / self._seconds_per_step, 1, _MAX_DECODE_STEPS))

    def _create_update(self, batch_index: int, initial_length: int) -> TokenUpdate:
        """Report a sequence's new tokens, and free its batch index if it has finished."""
        state, task = self.runner.state, self.running_requests[batch_index]
        tokens = state.tokens[batch_index, : state.lengths[batch_index]]
        logprobs = []
        if (top_count := task.request.logprobs) is not None:
            logprobs = self.runner.get_sampled_logprobs(batch_index, initial_length, top_count)
        if finish_reason := _FINISH_REASONS[state.status[batch_index]]:
            request = dataclasses.replace(task.request, prompt=tokens.copy())
            finish_reason = self._finish_request(batch_index, finish_reason, request)
        return TokenUpdate(task.request_id, tokens[initial_length:].tolist(), finish_reason, logprobs)

    def _create_score_update(self, batch_index: int) -> TokenUpdate:
        """Report a continuation once all of it is scored, so that a retry can start from its first token."""
        task = self.running_requests[batch_index]
        assert task.request.continuation is not None
        if len(entries := task.scored_tokens) < len(task.request.continuation):
            return TokenUpdate(task.request_id, [], None)
        if not all(math.isfinite(entry.logprob) for entry in entries):
            return TokenUpdate(task.request_id, [], self._finish_request(batch_index, "error", task.request))
        del self.running_requests[batch_index]
        return TokenUpdate(task.request_id, [entry.token for entry in entries], "stop", entries)

    def _finish_request(self, batch_index: int, reason: FinishReason, retry: Request) -> FinishReason | None:
        """Free a batch index and return `reason`. After a first error, queue `retry` and return None."""
        task = self.running_requests.pop(batch_index)
        if reason == "error":
            self.runner.cached_lengths[batch_index] = 0
            # The NaN may be another request's, left in these slots or in a reused prefix. So the request
            # continues once in cleared slots, with nothing reused. Compression overwrites all slots already.
            if not task.is_retry and not self.runner.layout.is_budgeted:
                self.waiting_requests[task.request_id] = _Task(task.request_id, retry, is_retry=True)
                self.waiting_requests.move_to_end(task.request_id, last=False)
                return None
        return reason
