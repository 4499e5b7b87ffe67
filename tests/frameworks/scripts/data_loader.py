"""Workers are forked after CUDA has started and while it has work, and a thread pins each batch."""

import torch
from torch.utils.data import DataLoader, TensorDataset

samples = torch.arange(64 * 1024).reshape(64, 1024)
total = torch.zeros(1024, dtype=torch.int64, device="cuda")
loader = DataLoader(
    TensorDataset(samples), batch_size=8, num_workers=2, pin_memory=True, multiprocessing_context="fork", timeout=60
)
for _epoch in range(3):
    for (batch,) in loader:
        assert batch.is_pinned()
        total += batch.cuda(non_blocking=True).sum(0)
assert total.tolist() == (3 * samples.sum(0)).tolist()
print(total[:4].tolist())
