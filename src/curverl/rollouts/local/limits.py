"""How each device likes to decode."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchLimits:
    max_rows: int
    burst: int = 1  # tokens between two looks at the results; a look makes the host wait for a GPU
    row_step: int = 1
    triton: bool = False  # whether attention is the Triton kernel, which a CUDA graph can replay
    block: int = 32  # tokens of a block of the cache
    prefill_tokens: int = 2048  # of one pass that fills the cache
    logits: int = 1 << 25  # held at once

    def padded(self, rows: int) -> int:
        """At most four sizes to a doubling, so that few graphs are recorded."""
        step = max(self.row_step, 1 << rows.bit_length() >> 3) if self.row_step > 1 else 1
        return -(-rows // step) * step


CPU_LIMITS = BatchLimits(max_rows=256)
CUDA_LIMITS = BatchLimits(max_rows=1024, burst=16, row_step=16, triton=True, prefill_tokens=4096)
# Torch's attention holds indices and scores for every row up to the longest one's length.
NO_TRITON_LIMITS = BatchLimits(max_rows=256, burst=16, prefill_tokens=4096)
