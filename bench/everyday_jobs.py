"""Everyday jobs: what people run around their training loop, with the frameworks' stock settings.

everyday.py runs them. Each returns a `Timing`. Weights are random and seeded, so nothing is downloaded.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from subject import read_counters


@dataclasses.dataclass
class Timing:
    """What one step cost. `check` must agree with a native run."""

    ms: float
    check: float
    counts: dict[str, Any] | None


Mark = tuple[float, dict[str, Any] | None]
JOBS: dict[str, Callable[[], Timing]] = {}


def job(function: Callable[[], Timing]) -> Callable[[], Timing]:
    JOBS[function.__name__.replace("_", "-")] = function
    return function


def mark() -> Mark:
    return time.perf_counter(), read_counters()


def between(start: Mark, end: Mark, steps: int, check: Any) -> Timing:
    def each_step(before: Any, after: Any) -> Any:
        if isinstance(after, dict):
            return {name: each_step((before or {}).get(name), value) for name, value in after.items()}
        return None if after is None else (after - (before or 0)) / steps

    return Timing((end[0] - start[0]) * 1e3 / steps, float(check), each_step(start[1], end[1]))


def timed(run: Callable[[], Any], warm: int = 0, repeats: int = 1, steps: int = 1) -> Timing:
    """`run` makes `steps` steps, and must end by reading a result, which it returns."""
    for _ in range(warm):
        run()
    start = mark()
    for _ in range(repeats):
        check = run()
    return between(start, mark(), repeats * steps, check)


def ready_torch() -> Any:
    import torch

    torch.manual_seed(0)
    torch.ones(1, device="cuda").item()
    return torch


def small_llama(layers: int) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=4000, hidden_size=512, intermediate_size=1536, num_hidden_layers=layers, num_attention_heads=8
    )
    return transformers.LlamaForCausalLM(config)


@contextlib.contextmanager
def process_group(torch: Any) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        dist, device = torch.distributed, torch.device("cuda:0")
        dist.init_process_group("nccl", init_method=f"file://{folder}/group", rank=0, world_size=1, device_id=device)
        yield dist
        dist.destroy_process_group()


def encoder_step(torch: Any) -> Callable[[], Any]:
    with torch.device("cuda"):
        model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True), 2)
        x = torch.randn(32, 256, 512)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> Any:
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@job
def triton_autotune() -> Timing:
    """The first call of a kernel with six configurations: thousands of event times."""
    torch = ready_torch()
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # Triton resolves a kernel's names in its module

    @triton.autotune([triton.Config({"B": b}, num_warps=w) for b in (256, 1024, 4096) for w in (2, 8)], key=["n"])  # type: ignore[untyped-decorator]
    @triton.jit  # type: ignore[untyped-decorator]
    def double(x, out, n, B: tl.constexpr):  # type: ignore[no-untyped-def]
        i = tl.program_id(0) * B + tl.arange(0, B)
        tl.store(out + i, 2 * tl.load(x + i, i < n), i < n)

    n = 1 << 24
    x = torch.randn(n, device="cuda")
    out = torch.empty_like(x)

    def step() -> Any:
        double[lambda meta: (triton.cdiv(n, meta["B"]),)](x, out, n)
        return out.abs().sum().item()

    return timed(step)


@job
def jax_first_step() -> Timing:
    """The first call of a convolution's gradient, which XLA autotunes."""
    import jax
    import jax.numpy as jnp

    x, w = jnp.ones((32, 32, 14, 14)), jnp.ones((64, 32, 3, 3)).block_until_ready()
    gradient = jax.jit(jax.grad(lambda w, x: jnp.tanh(jax.lax.conv(x, w, (1, 1), "SAME") / 1e3).sum()))
    return timed(lambda: f"{gradient(w, x).sum():.3g}")


@job
def jax_host_batches() -> Timing:
    """A step fed small NumPy batches; the result is read once in 60 steps."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    update, rng = jax.jit(lambda p, x, y: p + x.mean() + y.mean()), np.random.default_rng(0)

    def steps() -> Any:
        p = jnp.zeros(64)
        for _ in range(60):
            p = update(p, rng.random((32, 8), "f"), rng.integers(0, 10, 32))
        return float(p[0])

    return timed(steps, warm=1, steps=60)


@job
def nccl_start() -> Timing:
    """What torchrun or accelerate does on one GPU: start NCCL, reduce, stop it."""
    torch = ready_torch()

    def step() -> Any:
        with process_group(torch) as dist:
            x = torch.ones(1, device="cuda")
            dist.all_reduce(x)
            return x.item()

    return timed(step)


@job
def expandable_segments() -> Timing:
    """Allocates and frees 4 GiB through the virtual memory calls."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    torch = ready_torch()

    def step() -> Any:
        check = torch.ones(1 << 30, device="cuda")[-1].item()
        torch.cuda.empty_cache()
        return check

    return timed(step)


@job
def malloc_async() -> Timing:
    """A training step on the stream-ordered allocator."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    return timed(encoder_step(ready_torch()), warm=2, repeats=3)


@job
def save_checkpoint() -> Timing:
    """torch.save of 300 small tensors, 5 MB in all."""
    torch = ready_torch()
    state = {i: torch.randn(8, 512, device="cuda") for i in range(300)}
    state[0][0, 0].item()
    file = io.BytesIO()
    timing = timed(lambda: torch.save(state, file) or 0)
    file.seek(0)
    timing.check = sum(t.double().sum().item() for t in torch.load(file, map_location="cpu").values())
    return timing


@job
def fresh_images() -> Timing:
    """A ResNet-18 step on images that were 8-bit before the usual normalization; 19 MB a batch."""
    torch = ready_torch()
    import torchvision

    def batch() -> Any:
        x = torch.nn.functional.interpolate(torch.rand(32, 3, 14, 14), 224, mode="bicubic")
        x = ((x + 0.03 * torch.randn_like(x)).clamp(0, 1) * 255).to(torch.uint8).float() / 255
        return torchvision.transforms.functional.normalize(x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]).pin_memory()

    batches = iter([batch() for _ in range(10)])
    model = torchvision.models.resnet18(num_classes=10).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)

    def step() -> Any:
        optimizer.zero_grad()
        x = next(batches).cuda(non_blocking=True)
        model(x).square().mean().backward()
        optimizer.step()
        return x.abs().mean().item()

    return timed(step, warm=3, repeats=7)


@job
def managed_array() -> Timing:
    """Twenty passes over 256 MiB of managed memory that the host never touches."""
    import cupy as cp

    cp.cuda.set_allocator(cp.cuda.MemoryPool(cp.cuda.malloc_managed).malloc)
    x = cp.ones(64 << 20, "f")

    def step() -> Any:
        for _ in range(10):
            cp.multiply(x, 1.0001, out=x)
            cp.add(x, 1, out=x)
        return float(x[::4096].sum())

    return timed(step, warm=1, repeats=2)


@job
def trainer_lora() -> Timing:
    """A step of Hugging Face's Trainer: LoRA, fp16 with a gradient scaler, clipping, two micro-batches."""
    torch = ready_torch()
    import peft
    import transformers

    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model, rows, ends = peft.get_peft_model(small_llama(6), lora), [], []
    for i in range(512):
        ids, mask = torch.randint(1, 4000, (128,)), (torch.arange(128) < 100 + i % 28).long()
        rows.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(mark())

    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        max_steps=30,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        fp16=True,
        logging_steps=10,
        save_strategy="no",
        learning_rate=1e-3,
        report_to=[],
        disable_tqdm=True,
    )
    loss = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train().training_loss
    return between(ends[9], ends[29], 20, loss)


@job
def generate_sampled() -> Timing:
    """A token of `generate` with sampling and a padded batch."""
    torch = ready_torch()
    with torch.device("cuda"):
        model = small_llama(16).to(torch.bfloat16).eval()
    prompt = torch.randint(3, 4000, (2, 16)).cuda()
    mask = torch.ones_like(prompt)
    mask[0, :3] = 0

    def step() -> Any:
        torch.manual_seed(1)
        tokens = model.generate(
            prompt,
            attention_mask=mask,
            min_new_tokens=48,
            max_new_tokens=48,
            pad_token_id=0,
            do_sample=True,
            top_p=0.9,
            temperature=0.7,
        )
        return tokens.sum().item()

    return timed(step, warm=1, steps=48)


@job
def print_tensor() -> Timing:
    """What a notebook does with the last line of a cell."""
    torch = ready_torch()
    x = torch.randn(512, 512, device="cuda")
    return timed(lambda: sum(repr(x).encode()), warm=1)


@job
def bnb_adamw() -> Timing:
    """A training step with bitsandbytes' AdamW8bit, which synchronizes after each of the 75 parameters."""
    torch = ready_torch()
    import bitsandbytes

    with torch.device("cuda"):
        model, tokens = small_llama(8), torch.randint(3, 4000, (4, 64))
    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters(), 1e-4)

    def step() -> Any:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return timed(step, warm=3, repeats=5)


@job
def logged_scalars() -> Timing:
    """A training step that logs the norm of each of its 24 gradients."""
    torch = ready_torch()
    with torch.device("cuda"):
        model, x = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(12))), torch.randn(64, 256)

    def step() -> Any:
        model.zero_grad()
        model(x).square().mean().backward()
        norms = [parameter.grad.norm() for parameter in model.parameters()]
        return sum(norm.item() for norm in norms)

    return timed(step, warm=2, repeats=5)


@job
def compile_max_autotune() -> Timing:
    """The first call of a small model under torch.compile, which times each candidate kernel."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
    torch = ready_torch()
    with torch.device("cuda"):
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.LayerNorm(256)).half().eval()
        x = torch.randn(256, 256).half()
    compiled = torch.compile(model, mode="max-autotune")

    def step() -> Any:
        with torch.no_grad():
            return f"{compiled(x).float().abs().mean().item():.2g}"

    return timed(step)


@job
def ddp_first_steps() -> Timing:
    """Wraps a ResNet-18 in DistributedDataParallel, and trains it for three steps."""
    torch = ready_torch()
    import torchvision

    def steps() -> Any:
        with process_group(torch), torch.device("cuda"):
            model = torch.nn.parallel.DistributedDataParallel(torchvision.models.resnet18(num_classes=10))
            optimizer, x = torch.optim.SGD(model.parameters(), 1e-4, 0.9), torch.randn(16, 3, 64, 64)
            for _ in range(3):
                optimizer.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                optimizer.step()
            return f"{loss.item():.2g}"

    return timed(steps)


@job
def flax_train() -> Timing:
    """Builds a Flax model, trains it on 30 NumPy batches, and fetches its parameters."""
    import flax.linen as nn
    import jax
    import numpy as np
    import optax

    jax.numpy.ones(1).block_until_ready()
    model, optimizer = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)]), optax.adam(1e-3)
    rng = np.random.default_rng(0)

    def loss_of(parameters: Any, x: Any, y: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(parameters, x), y).mean()

    def update(parameters: Any, state: Any, x: Any, y: Any) -> Any:
        changes, state = optimizer.update(jax.grad(loss_of)(parameters, x, y), state)
        return optax.apply_updates(parameters, changes), state

    def train() -> Any:
        parameters = model.init(jax.random.key(0), np.zeros((64, 128), "f"))
        state, compiled = optimizer.init(parameters), jax.jit(update)
        for _ in range(30):
            parameters, state = compiled(parameters, state, rng.random((64, 128), "f"), rng.integers(0, 10, 64))
        return f"{sum(abs(leaf).sum() for leaf in jax.tree.leaves(jax.device_get(parameters))):.3g}"

    return timed(train)


@job
def diffusion_sample() -> Timing:
    """A denoising step of diffusers' DDIM pipeline, with a small UNet."""
    torch = ready_torch()
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(32, block_out_channels=(64, 128), **blocks)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to("cuda")
    pipeline.set_progress_bar_config(disable=True)

    def sample() -> Any:
        images = pipeline(4, torch.Generator().manual_seed(0), num_inference_steps=20, output_type="np").images
        return f"{images.mean():.3g}"

    return timed(sample, warm=1, steps=20)


@job
def numba_stencil() -> Timing:
    """A call of a Numba kernel on NumPy arrays, which it copies there and back."""
    import numpy as np
    from numba import cuda

    @cuda.jit
    def smooth(x, out):  # type: ignore[no-untyped-def]
        i = cuda.grid(1)
        if 0 < i < x.size - 1:
            out[i] = (x[i - 1] + x[i] + x[i + 1]) / 3

    rng = np.random.default_rng(0)

    def step() -> Any:
        x, out = cuda.to_device(rng.random(4096, "f")), cuda.to_device(np.zeros(4096, "f"))
        smooth[128, 32](x, out)
        return out.copy_to_host().sum()

    return timed(step, warm=2, repeats=20)
