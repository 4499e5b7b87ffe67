"""Prints a result from inside each of two profiles and one from after them, then whether kernels were timed."""

import torch
from torch.profiler import ProfilerActivity, profile

values = torch.arange(1024, device="cuda")
for _ in range(2):
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        print((values + values).sum().item())
events = profiler.key_averages()
assert "aten::add" in {event.key for event in events}
with torch.cuda.profiler.profile():
    print((values * 3).sum().item())
print("kernels timed:", any(event.self_device_time_total > 0 for event in events))
