"""Calls of `generate` on tiny random models. Each case returns all that a program could see of its call.

As a program, it prints a digest of each case on the GPU, and the round trips on stderr.
"""

import functools
import hashlib
import sys

import torch
import transformers
from print_cases import round_trips

SIZES = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
DECODER = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.3}
WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**DECODER),
    "eager": lambda: transformers.LlamaConfig(**DECODER, attn_implementation="eager"),
    "gemma": lambda: transformers.Gemma3TextConfig(**DECODER, **WINDOWS),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=48, n_embd=32, n_layer=2, n_head=4, n_positions=20, bos_token_id=1, eos_token_id=2
    ),
    "t5": lambda: transformers.T5Config(
        vocab_size=48, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0
    ),
    "mamba": lambda: transformers.MambaConfig(**SIZES, state_size=4),
}
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
SAMPLED = {"do_sample": True, "top_p": 0.9, "temperature": 1.5}
CASES = {}


@functools.cache
def model_of(name, device):
    torch.manual_seed(0)
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    return kind.from_config(CONFIGS[name]()).to(device).eval()


def prompt_of(device, rows=1, padding=0):
    ids = torch.randint(3, 48, (rows, 6), generator=torch.Generator().manual_seed(1))
    ids[0, :padding] = 0
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).long().to(device)}


def describe(value):
    if isinstance(value, transformers.Cache):
        parts = getattr(value, "layers", None) or [value.self_attention_cache, value.cross_attention_cache]
        return [int(value.get_seq_length()), *map(describe, parts)]
    if hasattr(value, "is_sliding"):
        return describe([value.keys, value.values])
    if isinstance(value, dict):
        return {key: describe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [describe(each) for each in value]
    return (type(value).__name__, str(value.dtype), value.tolist()) if torch.is_tensor(value) else value


class Streamer(list):
    def put(self, tokens):
        self.append(tokens)

    def end(self):
        self.append("end")


def generate(model, inputs, **options):
    """The output, and the random numbers that follow it."""
    torch.manual_seed(2)
    output = model.generate(**inputs, **{"max_new_tokens": 40, "pad_token_id": 0} | options)
    sequences = output if torch.is_tensor(output) else output.sequences
    return {"output": output, "flat": sequences.view(-1), "next": torch.rand(3, device=model.device)}


def ending_early(model, inputs, steps, **options):
    """Options under which each sequence ends by its step in `steps`: what it would have had there ends it."""
    free = {key: value for key, value in options.items() if key in SAMPLED or key == "max_new_tokens"}
    free["max_new_tokens"] = max(steps)
    tokens = generate(model, inputs, **free, eos_token_id=None)["output"][:, -max(steps) :].tolist()
    return options | {"eos_token_id": [row[step - 1] for row, step in zip(tokens, steps, strict=True)]}


def add(name, model="llama", rows=1, padding=0, steps=None, streams=False, **options):
    def case(device):
        network, inputs = model_of(model, device), prompt_of(device, rows, padding)
        chosen = ending_early(network, inputs, steps, **options) if steps else options
        streamer = Streamer() if streams else None
        result = generate(network, inputs, streamer=streamer, **chosen)
        assert not steps or result["flat"].numel() <= rows * (6 + max(steps))
        return result | {"streamed": streamer}

    CASES[name] = case


add("greedy", eos_token_id=None)
add("fixed_length", min_new_tokens=40, eos_token_id=2)
add("ends_at_once", steps=[1], **EVERYTHING)
add("ends_early", steps=[7], **EVERYTHING, output_hidden_states=True)
add("ends_at_its_least", min_new_tokens=5, eos_token_id=list(range(1, 40)), **EVERYTHING)
add("ends_just_before_its_most", steps=[9], max_new_tokens=10, **SAMPLED, **EVERYTHING)
add("sampled", steps=[9], **SAMPLED, **EVERYTHING)
add("padded_batch", rows=3, padding=2, steps=[3, 11, 6], **EVERYTHING)
add("sampled_batch", rows=3, padding=2, steps=[8, 2, 5], **SAMPLED)
add("lone_padded_prompt", padding=2, steps=[9], streams=True, **SAMPLED, **EVERYTHING)
add("streamed", steps=[9], streams=True, **SAMPLED)
add("streamed_batch_to_the_end", rows=2, streams=True, eos_token_id=None)
add("penalties", rows=2, eos_token_id=list(range(1, 12)), repetition_penalty=1.3, no_repeat_ngram_size=2, **SAMPLED)
add("several_for_one_prompt", num_return_sequences=3, eos_token_id=list(range(1, 12)), **SAMPLED)
add("no_cache", steps=[5], use_cache=False, **EVERYTHING)
add("static_cache", steps=[5], cache_implementation="static", disable_compile=True)
add("eager_attention", "eager", rows=2, padding=1, steps=[4, 6], **EVERYTHING, output_attentions=True)
add("window_not_yet_full", "gemma", steps=[3], **SAMPLED, **EVERYTHING)
add(
    "window_full",
    "gemma",
    rows=2,
    padding=2,
    eos_token_id=list(range(1, 40)),
    min_new_tokens=9,
    **SAMPLED,
    **EVERYTHING,
)
add("ends_at_the_last_position", "gpt2", min_new_tokens=13, eos_token_id=list(range(1, 48)), suppress_tokens=[0])
add("encoder_and_decoder", "t5", rows=2, padding=2, steps=[4, 7], **SAMPLED, **EVERYTHING)
add("recurrent", "mamba", steps=[4], **SAMPLED)


def chat(device):
    """The second turn goes on from the first one's cache."""
    model, inputs = model_of("llama", device), prompt_of(device)
    options = ending_early(model, inputs, [6], **SAMPLED)
    cache = transformers.DynamicCache(config=model.config)
    first = generate(model, inputs, past_key_values=cache, **options)
    ids = torch.cat([first["output"], inputs["input_ids"]], dim=1)
    second = generate(
        model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, past_key_values=cache, **options
    )
    return [first, second, cache]


def embeddings(device):
    model, inputs = model_of("llama", device), prompt_of(device)
    with torch.inference_mode():
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
        return generate(model, inputs, **ending_early(model, inputs, [5], **SAMPLED))


CASES |= {"chat": chat, "embeddings": embeddings}


if __name__ == "__main__":
    for name, case in CASES.items():
        print(name, hashlib.sha256(repr(describe(case("cuda"))).encode()).hexdigest()[:16], flush=True)
    for name in ("fixed_length", "streamed_batch_to_the_end"):
        before = round_trips()
        CASES[name]("cuda")
        print(f"round trips of {name}: {round_trips() - before}", file=sys.stderr)
