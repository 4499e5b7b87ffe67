"""Which calls of `generate` may run past their end: those whose extra steps can do no harm, and can be undone."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from transformers import cache_utils

CRITERIA = {"MaxLengthCriteria", "EosTokenCriteria", "MaxTimeCriteria", "StopStringCriteria"}
# None of these processors has a state. The first kind never brings back a token that was ruled out.
NARROWING = {
    *("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor", "RepetitionPenaltyLogitsProcessor"),
    *("NoRepeatNGramLogitsProcessor", "NoBadWordsLogitsProcessor", "SuppressTokensLogitsProcessor"),
    *("SuppressTokensAtBeginLogitsProcessor", "TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper"),
    *("MinPLogitsWarper", "TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper", "LogitNormalization"),
}
PROCESSORS = NARROWING | {
    *("EncoderRepetitionPenaltyLogitsProcessor", "EncoderNoRepeatNGramLogitsProcessor", "TopHLogitsWarper"),
    *("SequenceBiasLogitsProcessor", "ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor"),
    *("InfNanRemoveLogitsProcessor", "ExponentialDecayLengthPenalty"),
}
HOOKING_LIBRARIES = {"transformers", "accelerate", "peft"}
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


def kind_of(thing: object) -> str:
    """Its class's name, if that is transformers' own."""
    kind = type(thing)
    return kind.__name__ if kind.__module__.startswith("transformers.") else f"{kind.__module__}.{kind.__name__}"


@dataclasses.dataclass
class Call:
    """The arguments of transformers' loop for greedy and sampled decoding."""

    model: Any
    input_ids: Any
    processors: Any
    criteria: Any
    config: Any
    model_kwargs: dict[str, Any]
    eos_ids: list[int]
    pad_id: int | None

    @property
    def cache(self) -> Any:
        return next((self.model_kwargs[name] for name in CACHE_NAMES if self.model_kwargs.get(name) is not None), None)

    @property
    def cache_is_seen(self) -> bool:
        return bool(self.config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False))

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    def growing_cache(self) -> Any:
        """The cache, or its decoder's part, if a step only adds a column to its layers."""
        cache = self.cache
        cache = cache.self_attention_cache if type(cache) is cache_utils.EncoderDecoderCache else cache
        if type(cache) is not cache_utils.DynamicCache or cache.offloading:
            return None
        kinds = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
        is_plain = all(type(layer) in kinds and not getattr(layer, "record_past", False) for layer in cache.layers)
        return cache if is_plain else None

    def reason_to_step_aside(self) -> str | None:
        if self.config.is_assistant:
            return "the model assists another"
        if torch.distributed.is_available() and torch.distributed.is_initialized():  # noqa: SIM102
            if torch.distributed.get_world_size() > 1:
                return "several processes may have to make the same steps"
        if self.model.training:
            return "the model is in training mode; call its eval()"
        for each, known in [
            *((one, CRITERIA) for one in self.criteria),
            *((one, PROCESSORS) for one in self.processors),
        ]:
            if kind_of(each) not in known:
                return f"{kind_of(each)} would see steps that are later undone"
        if self.criteria.max_length is None:
            return "it has no maximum length"
        if self.eos_ids and not 0 <= (self.pad_id or 0) < getattr(self.text_config, "vocab_size", 0):
            return "the padding token is not in the model's vocabulary"
        if "dynamic" in str(getattr(self.text_config, "rope_parameters", None)):
            return "dynamic RoPE scaling remembers the longest sequence"
        if self.cache_is_seen and self.config.use_cache and self.growing_cache() is None:
            return "it cannot trim this kind of cache"
        if self._has_users_hooks():
            return "the model's forward hooks would see steps that are later undone"
        return None

    def _has_users_hooks(self) -> bool:
        everywhere = torch.nn.modules.module
        tables = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
        tables += [table for part in self.model.modules() for table in (part._forward_hooks, part._forward_pre_hooks)]
        hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
        return any(str(getattr(hook, "__module__", "")).partition(".")[0] not in HOOKING_LIBRARIES for hook in hooks)

    def checks_its_mask(self) -> bool:
        """A compiled model does not, and must be given plain tensors."""
        attention = str(self.text_config._attn_implementation)
        checks = "sdpa" in attention or "flash" in attention
        checks = checks or (attention == "eager" and self.model.config.is_encoder_decoder)
        return (
            checks
            and not getattr(self.cache, "is_compileable", False)
            and not any(
                part._compiled_call_impl is not None or hasattr(vars(part).get("forward"), "_torchdynamo_orig_callable")
                for part in self.model.modules()
            )
        )

    def length_that_cannot_end(self) -> int:
        """No sequence ends at this length or less, but for the maximum."""
        eos = self.config._eos_token_tensor
        others = [each for each in self.criteria if kind_of(each) != "MaxLengthCriteria"]
        if not others:
            return int(self.criteria.max_length)
        ends_by_eos = all(kind_of(each) == "EosTokenCriteria" and each.eos_token_id is eos for each in others)
        # Token 0 is chosen when no score is a number.
        if not ends_by_eos or 0 in self.eos_ids or not all(kind_of(each) in NARROWING for each in self.processors):
            return 0
        length = 0
        for each in self.processors:
            if kind_of(each) == "MinLengthLogitsProcessor" and each.eos_token_id is eos:
                length = max(length, each.min_length)
            elif kind_of(each) == "MinNewTokensLengthLogitsProcessor" and each.eos_token_id is eos:
                length = max(length, each.prompt_length_to_skip + each.min_new_tokens)
        return length

    def length_that_must_be_sure(self) -> float:
        """From here on, another step might need a position that the model lacks."""
        positions = getattr(self.text_config, "max_position_embeddings", None)
        if not isinstance(positions, int):
            return float("inf")
        prompts = [getattr(self.config, "_mask_length", 0)]
        if not self.model.config.is_encoder_decoder:
            names = ("attention_mask", "inputs_embeds")
            prompts += [
                self.model_kwargs[name].shape[1] for name in names if torch.is_tensor(self.model_kwargs.get(name))
            ]
        return positions - max(max(prompts) - int(self.input_ids.shape[1]), 0)
