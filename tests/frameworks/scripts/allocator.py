"""Memory grows, shrinks, runs out and is captured, under whichever allocator PYTORCH_CUDA_ALLOC_CONF picks."""

import torch

total = torch.zeros(1, dtype=torch.int64, device="cuda")
backend = torch.cuda.get_allocator_backend()
if backend == "native":
    print(f"expandable_segments:{all(segment['is_expandable'] for segment in torch.cuda.memory_snapshot())}")
else:
    print(f"backend:{backend}")

for millions in (1, 7, 3, 12):
    values = torch.arange(millions * 10**6)
    copy = values.cuda().clone()
    total += copy.sum()
    assert torch.equal(copy.cpu(), values)
    del copy
    torch.cuda.empty_cache()
print(total.item(), torch.cuda.memory_allocated())

torch.cuda.set_per_process_memory_fraction(0.01)  # or a segment would take the whole GPU on its way to failing
try:
    torch.empty(2**40, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print("out of memory")

side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    total.copy_((total * 3 + 1) % 1000003)
torch.cuda.current_stream().wait_stream(side)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    total.copy_((total * 3 + 1) % 1000003)
for _ in range(5):
    graph.replay()
print(total.item())
