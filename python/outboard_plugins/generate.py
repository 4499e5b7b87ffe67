"""Keeps `generate` in transformers from waiting for the GPU at each token.

transformers' own loop still runs. It gets another check for its end, and an attention mask that the host knows.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation import utils

from . import late_read, step_aside
from .generate_rules import Call
from .known_mask import KnownMask
from .late_stop import LateStop, WrongGuess

SPECIAL_TOKENS = ("_bos_token_tensor", "_eos_token_tensor", "_pad_token_tensor", "_decoder_start_token_tensor")
MASKS = ("attention_mask", "decoder_attention_mask")

_stop_check: contextvars.ContextVar[LateStop | None] = contextvars.ContextVar("stop_check", default=None)
_given_padding: weakref.WeakSet[Any] = weakref.WeakSet()  # models for which a guess was wrong


def _step_aside(reason: str) -> None:
    step_aside("this call of generate", reason)


def _prepare_tokens(prepare: Callable[..., None]) -> Callable[..., None]:
    """transformers puts its special tokens on the GPU, and then reads them to check them. Here it checks first."""

    @functools.wraps(prepare)
    def prepare_on_cpu(model: Any, config: Any, *args: Any, device: Any = None, **kwargs: Any) -> None:
        if device is None or not late_read.is_remote(device):
            return prepare(model, config, *args, device=device, **kwargs)
        if config.get_generation_mode() not in (utils.GenerationMode.GREEDY_SEARCH, utils.GenerationMode.SAMPLE):
            _step_aside("it knows only greedy and sampled decoding")
        elif type(model)._sample is not utils.GenerationMixin._sample:
            _step_aside(f"{type(model).__name__} has a loop of its own")
        prepare(model, config, *args, device="cpu", **kwargs)
        for name in SPECIAL_TOKENS:
            if (token := getattr(config, name)) is not None:
                setattr(config, name, token.to(device))
                getattr(config, name).known_ids = token.flatten().tolist()
        return None

    return prepare_on_cpu


def _ids_of(token: Any) -> list[int]:
    return [] if token is None else list(getattr(token, "known_ids", None) or token.flatten().tolist())


def _may_guess(call: Call) -> bool:
    """A lone prompt is seldom padded, and a start from an empty cache is easily made again."""
    cache = call.growing_cache()
    return (
        call.input_ids.shape[0] == 1
        and not call.model.config.is_encoder_decoder
        and cache is not None
        and cache.get_seq_length() == 0
        and call.model not in _given_padding
    )


def _with_check(check: LateStop | None, loop: Callable[..., Any], model_kwargs: dict[str, Any]) -> Any:
    outer = _stop_check.set(check)
    try:
        return loop(**model_kwargs)
    finally:
        _stop_check.reset(outer)


def _decode(loop: Callable[..., Any], call: Call, streamer: Any) -> Any:
    model_kwargs, guess = dict(call.model_kwargs), None
    for name in MASKS:
        mask: Any = model_kwargs.get(name)
        if type(mask) is not torch.Tensor or mask.ndim != 2 or mask.is_floating_point() or not call.checks_its_mask():
            continue
        if guess is None and _may_guess(call) and late_read.is_remote(mask.device):
            guess = late_read.LateRead((mask == 1).all())
            model_kwargs[name] = KnownMask.of(mask, torch.ones_like(mask, device="cpu"))
        else:
            model_kwargs[name] = KnownMask.of(mask, mask.cpu())

    if guess is not None:
        cache, generator = call.growing_cache(), late_read.generator_of(call.input_ids.device)
        empty_layers, random_state = [copy.copy(layer) for layer in cache.layers], generator.get_state()
    try:
        return _with_check(LateStop(call, streamer, guess), loop, model_kwargs)
    except WrongGuess:
        _given_padding.add(call.model)
        cache.layers[:] = empty_layers
        generator.set_state(random_state)
    return _decode(loop, call, streamer)


def _run_ahead(sample: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sample)
    def sample_ahead(
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        arguments = (model, input_ids, logits_processor, stopping_criteria, generation_config)
        loop = functools.partial(sample, *arguments, synced_gpus=synced_gpus, streamer=streamer)
        if not late_read.is_remote(input_ids.device) or type(model)._sample is not sample_ahead:
            return _with_check(None, loop, model_kwargs)
        eos, pad = _ids_of(generation_config._eos_token_tensor), _ids_of(generation_config._pad_token_tensor)
        call = Call(*arguments, model_kwargs, eos, pad[0] if pad else None)
        if reason := "synced_gpus is set" if synced_gpus else call.reason_to_step_aside():
            _step_aside(reason)
            return _with_check(None, loop, model_kwargs)

        output = _decode(loop, call, streamer)
        if isinstance(output, torch.Tensor):  # Trimming has left a view.
            return output.contiguous()
        output.sequences = output.sequences.contiguous()
        return output

    return sample_ahead


def install() -> None:
    mixin, usual_check = utils.GenerationMixin, utils.StopCheck
    prepare, sample = _prepare_tokens(mixin._prepare_special_tokens), _run_ahead(mixin._sample)

    def choose_check(*args: Any, **kwargs: Any) -> Any:
        return _stop_check.get() or usual_check(*args, **kwargs)

    mixin._prepare_special_tokens, mixin._sample, utils.StopCheck = prepare, sample, choose_check
