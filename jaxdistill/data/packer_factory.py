"""Creates a `Packer` whose packed sequences meet the attention kernel's constraints."""

import math

from jaxdistill.data.packing import Packer, select_packed_lengths
from jaxdistill.distributed.hardware import Chip
from jaxdistill.kernels.attention import get_length_multiple, supports_prefix_sharing


def create_packer(
    chip: Chip,
    microbatch_size: int,
    length: int,
    tensor_size: int,
    step_tokens: float = math.inf,
    pairs: bool = False,
) -> Packer:
    """Choose packed lengths for steps of `step_tokens` tokens, or one length if it is infinite."""
    multiple = get_length_multiple(chip, length, tensor_size)
    lengths = select_packed_lengths(step_tokens, microbatch_size, length, multiple)
    return Packer(microbatch_size, lengths, supports_prefix_sharing(chip), pairs)
