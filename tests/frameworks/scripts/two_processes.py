"""A child changes its parent's tensor in place. Only an interprocess event orders their slow kernels."""

import ctypes

import torch
import torch.multiprocessing as multiprocessing

SLOW = 10**8  # cycles
PR_SET_PTRACER, ANY_PROCESS = 0x59616D61, ctypes.c_long(-1)


def child(orders, answers):
    tensor, event = orders.get(timeout=60)
    for factor in iter(lambda: orders.get(timeout=60), None):
        event.wait()
        torch.cuda._sleep(SLOW)
        tensor.mul_(factor)
        event.record()
        answers.put("queued")
    answers.put(tensor.sum().item())


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ANY_PROCESS, 0, 0, 0)  # expandable segments are shared with pidfd_getfd
    context = multiprocessing.get_context("spawn")
    orders, answers = context.Queue(), context.Queue()
    process = context.Process(target=child, args=(orders, answers), daemon=True)
    process.start()
    wanted = torch.arange(1 << 20)
    tensor, event = wanted.cuda(), torch.cuda.Event(interprocess=True)
    orders.put((tensor, event))
    for factor in (2, 3, 5):
        torch.cuda._sleep(SLOW)
        tensor.add_(1)
        event.record()
        orders.put(factor)
        assert answers.get(timeout=60) == "queued"
        event.wait()
        wanted = (wanted + 1) * factor
        assert torch.equal(tensor.cpu(), wanted)
    orders.put(None)
    print(answers.get(timeout=60), wanted.sum().item())
    process.join()
    assert process.exitcode == 0
