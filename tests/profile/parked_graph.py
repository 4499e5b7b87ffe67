"""Profiles a CUDA graph before and after the session has been parked. Prints how many kernels each profile has."""

import ctypes
import os

import torch

values = torch.zeros(1024, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    values.add_(1).mul_(2)
driver = ctypes.CDLL("libcuda.so.1")
for _ in range(3):
    with torch.profiler.profile() as profile:
        graph.replay()
        values.sub_(1)
    print(sum("elementwise" in event.name for event in profile.events()))
    for step in ("Lock", "Checkpoint", "Restore", "Unlock"):
        assert getattr(driver, f"cuCheckpointProcess{step}")(os.getpid(), None) == 0, step
    graph.replay()
print(values[0].item())
