"""Selects the faster of PyTorch's two float32 matmul backends on this processor.

The default, MKL, runs at under half speed on recent AMD CPUs. Allowing bfloat16 dispatches
to oneDNN, which still computes in float32 unless the processor has AMX.
"""

import timeit

import torch


def select_fastest_matmul() -> None:
    left, right = torch.randn(256, 1024), torch.randn(1024, 1024)
    exact, seconds = left.double() @ right.double(), {}
    for precision in "none", "bf16":
        torch.backends.mkldnn.matmul.fp32_precision = precision
        if (left @ right - exact).abs().max() < 1e-3:
            seconds[precision] = min(timeit.repeat(lambda: left @ right, number=5))
    torch.backends.mkldnn.matmul.fp32_precision = min(seconds, key=seconds.__getitem__)
