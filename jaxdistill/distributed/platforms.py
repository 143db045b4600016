"""The settings that differ between CPU, GPU and TPU."""

import math
from typing import NamedTuple


class PlatformConfig(NamedTuple):
    """The defaults are those of an accelerator."""

    compute_dtype: str = "bfloat16"  # for `dtype: auto`
    has_torus_topology: bool = False  # device order matters, and only `data` may span slices
    # Training
    packed_lengths: tuple[int, ...] = (4096, 2048, 1024)  # of a packed row, in order of preference
    loss_chunk_size: int = 1024
    max_saved_activation_bytes: float = math.inf  # above this, gradient checkpointing is preferred
    has_device_memory: bool = True  # separate from the host's, so that offloading frees it
    prefetches_teacher_states: bool = False
    # Kernels. Small attention blocks skip more masked work, and large ones suit long rows.
    short_block_size: int = 512
    long_block_size: int = 512
    max_transposed_matmul_tokens: int = 0  # see `apply_weight`
    # Inference; see `SchedulerConfig`.
    max_num_seqs: int = 256
    attention_group_size: int = 64
    page_size: int = 256
    max_prefill_tokens: int = 8192
    num_decode_steps: int = 16
    kv_cache_bytes: int | None = None  # None selects a fraction of the device's memory


PLATFORM_CONFIGS = {
    "gpu": PlatformConfig(),
    "tpu": PlatformConfig(has_torus_topology=True),
    "cpu": PlatformConfig(
        compute_dtype="float32",
        packed_lengths=(1024,),
        loss_chunk_size=128,
        max_saved_activation_bytes=2 * 2**30,  # other processes share the host's memory
        has_device_memory=False,
        prefetches_teacher_states=True,  # uses the cores that the student's serial code leaves idle
        short_block_size=32,
        long_block_size=256,
        max_transposed_matmul_tokens=64,
        max_num_seqs=64,
        attention_group_size=8,
        page_size=32,
        max_prefill_tokens=1024,
        num_decode_steps=4,
        kv_cache_bytes=4 * 2**30,
    ),
}
