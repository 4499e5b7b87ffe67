"""Numba links each kernel at run time, and copies NumPy arguments in and out around the launch."""

import numpy as np
from numba import cuda

if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda still looks for it
    np.row_stack = np.vstack


@cuda.jit
def histogram(values, counts):
    i = cuda.grid(1)
    if i < values.size:
        cuda.atomic.add(counts, values[i] % counts.size, 1)


values = np.arange(50000, dtype=np.int32) * 7919 % 1009
counts = np.zeros(16, dtype=np.int32)
histogram[196, 256](values, counts)
assert counts.tolist() == np.bincount(values % 16).tolist()

stream = cuda.stream()
on_device = cuda.to_device(counts, stream=stream)
histogram[196, 256, stream](cuda.to_device(values, stream=stream), on_device)
pinned = cuda.pinned_array(16, dtype=np.int32)
on_device.copy_to_host(pinned, stream=stream)
stream.synchronize()
assert pinned.tolist() == (2 * counts).tolist()
print(pinned.tolist())
