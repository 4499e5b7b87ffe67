"""torch.distributed on NCCL with one rank: collectives, then training under DistributedDataParallel."""

import os

import torch
import torch.distributed as dist

os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0", NCCL_DEBUG_FILE="/dev/stderr")
os.environ["NCCL_DEBUG"] = "WARN"
device = torch.device("cuda", 0)
torch.cuda.set_device(device)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)

values = torch.arange(6.0, device=device)
gathered = torch.empty_like(values)
dist.all_reduce(values)
dist.all_gather_into_tensor(gathered, values * 2)
dist.barrier()
assert gathered.tolist() == [0, 2, 4, 6, 8, 10]

torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 2).to(device))
for _ in range(3):
    model(values[None]).sum().backward()
gradient = model.module.weight.grad.tolist()
assert gradient == [[0, 3, 6, 9, 12, 15]] * 2
print(gathered.tolist(), gradient)
dist.destroy_process_group()
