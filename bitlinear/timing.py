"""Reading the time while a device works on its own."""

import time

import torch


def synchronized_clock(device: torch.device) -> float:
    """Seconds, once all the work queued on `device` has ended."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    """The GPU's time for one replay on the current stream."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000
