"""The check that ends each step of `generate`, read some steps late."""

from __future__ import annotations

import collections
import dataclasses
import math
import time
from typing import Any

import torch

from . import late_read
from .generate_rules import Call

FIRST_LEAD, LEAST_LEAD, MOST_LEAD = 8, 2, 64  # steps
POLL_SECONDS = 0.0002


class WrongGuess(BaseException):
    """The mask was not all ones. No handler in the model may take this for an error."""


@dataclasses.dataclass
class Step:
    """One whose end is not yet known, with what it takes to go back to it."""

    length: int
    read: late_read.LateRead  # which sequences are unfinished, and then the tokens if they are streamed
    random_state: Any
    evicted: list[tuple[Any, Any] | None]  # for each layer, the column that the next step pushes out of its window


class LateStop:
    """Has the interface of transformers' `StopCheck`."""

    def __init__(self, call: Call, streamer: Any, guess: late_read.LateRead | None) -> None:
        """`guess` tells whether the mask was all ones, as the model has been told."""
        self._streamer, self._guess = streamer, guess
        self._generator = late_read.generator_of(call.input_ids.device) if call.config.do_sample else None
        self._cache: Any = call.growing_cache() if call.cache_is_seen else None
        self._max_length = call.criteria.max_length
        self._cannot_end, self._must_be_sure = call.length_that_cannot_end(), call.length_that_must_be_sure()
        self._steps: collections.deque[Step] = collections.deque()
        self._length = 0
        self._has_ended = False
        # Any answer takes at least a round trip. This one has no step to wait for.
        self._probe: late_read.LateRead | None = guess or late_read.LateRead(call.input_ids[:1, :1].sum())
        self._round_trip = math.inf
        self._arrivals, self._first_arrival, self._lead = 0, 0.0, FIRST_LEAD

    def __call__(self, unfinished: Any, tokens: Any, length: int) -> bool:
        self._length = length
        if self._streamer is not None or self._cannot_end < length < self._max_length:
            news = unfinished[None] if self._streamer is None else torch.stack([unfinished, tokens])
            random_state = self._generator.get_state() if self._generator is not None else None
            self._steps.append(Step(length, late_read.LateRead(news), random_state, self._columns_to_be_evicted()))
        must_know = length >= self._max_length or length >= self._must_be_sure
        if must_know and self._steps:
            self._take_arrivals()
            if not self._has_ended and self._steps:
                self._steps[-1].read.wait()
        self._take_arrivals()
        while not self._has_ended and len(self._steps) > (0 if must_know else self._lead):
            time.sleep(POLL_SECONDS)
            self._take_arrivals()
        return self._has_ended or length >= self._max_length

    def _columns_to_be_evicted(self) -> list[tuple[Any, Any] | None]:
        return [
            (layer.keys[..., :1, :].clone(), layer.values[..., :1, :].clone())
            if layer.is_sliding and layer.is_initialized and layer.keys.shape[-2] == layer.sliding_window - 1
            else None
            for layer in (self._cache.layers if self._cache is not None else ())
        ]

    def _take_arrivals(self) -> None:
        if self._probe is not None:
            if not self._probe.has_arrived():
                return
            self._round_trip, self._probe = time.monotonic() - self._probe.started, None
            self._check_guess()
        while not self._has_ended and self._steps and self._steps[0].read.has_arrived():
            unfinished, *tokens = self._steps[0].read.value
            self._pace(self._steps[0].read)
            if self._streamer is not None:
                self._streamer.put(tokens[0].clone())
            self._has_ended = not unfinished.any()
            if not self._has_ended:
                self._steps.popleft()

    def _pace(self, arrived: late_read.LateRead) -> None:
        """Steps past the end are wasted, so no more are under way than it takes to keep the GPU busy."""
        now = time.monotonic()
        self._round_trip = min(self._round_trip, now - arrived.started)
        self._first_arrival = self._first_arrival or now
        if self._arrivals >= FIRST_LEAD and now > self._first_arrival:
            steps_a_round_trip = self._round_trip * self._arrivals / (now - self._first_arrival)
            self._lead = min(max(math.ceil(steps_a_round_trip) + 1, LEAST_LEAD), MOST_LEAD)
        self._arrivals += 1

    def _check_guess(self) -> None:
        guess, self._guess = self._guess, None
        if guess is not None:
            guess.wait()
            if not guess.value:
                raise WrongGuess

    def finish(self) -> int:
        """Undoes the steps past the end, and returns their number, by which transformers trims its output."""
        self._check_guess()
        extra = self._length - self._steps[0].length if self._has_ended else 0
        if extra > 0 and self._generator is not None:
            self._generator.set_state(self._steps[0].random_state)
        if extra > 0 and self._cache is not None:
            self._trim_cache(list(self._steps)[:extra])
        return extra

    def _trim_cache(self, steps: list[Step]) -> None:
        for number, layer in enumerate(self._cache.layers):
            if not layer.is_initialized or layer.keys.numel() == 0:
                continue
            evicted = [columns for step in steps if (columns := step.evicted[number]) is not None]
            for part, name in enumerate(("keys", "values")):
                whole = torch.cat([*(columns[part] for columns in evicted), getattr(layer, name)], dim=-2)
                setattr(layer, name, whole[..., : -len(steps), :].contiguous())
            if layer.is_sliding:
                layer.cumulative_length -= len(steps)
