"""GPU speeds: the time to decode and to train, at best and at worst.

The factors are fitted to the step times in Unsloth's saved notebooks;
tests/unit/planning/test_duration.py holds those runs.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from kit.core.shape import Shape
from kit.support.gpu import GPU


class Speed(NamedTuple):
    bandwidth: float
    """Of its memory, in GB/s."""
    teraflops: float
    """Dense, in 16 bits with float32 sums."""


# From the makers' data sheets. The first whose words are in the GPU's name is taken.
_SPEEDS = {
    "T4": Speed(320, 65), "L4": Speed(300, 121), "L40S": Speed(864, 362), "A10G?": Speed(600, 70),
    "A40": Speed(696, 150), "A6000": Speed(768, 155), "3060": Speed(360, 26), "3080": Speed(760, 60),
    "3090": Speed(936, 71), "4060": Speed(288, 44), "4070": Speed(504, 58), "4080": Speed(717, 97),
    "4090": Speed(1008, 165), "5080": Speed(960, 113), "5090": Speed(1792, 210),
    "A100.*40 ?GB": Speed(1555, 312), "A100": Speed(1935, 312), "H100 PCIe": Speed(2000, 756),
    "H100": Speed(3350, 989), "H200": Speed(4800, 989),
}  # fmt: skip
_UNKNOWN = {True: _SPEEDS["4090"], False: _SPEEDS["T4"]}  # by `at_best`
_TURING, _T4_FLOAT32_TERAFLOPS = 7.5, 8.1
_FUSED_ROWS = {True: 128, False: 32}  # by `at_best`: up to so many, bitsandbytes unpacks no 4-bit matrix on a T4
_QUERY_ROWS = 16  # vLLM's Triton attention pads the queries of each KV head to so many


def speed_of(gpu: GPU) -> Speed | None:
    if "Laptop" in gpu.name:  # it has a desktop GPU's number, and about half of its speed
        return None
    return next((speed for words, speed in _SPEEDS.items() if re.search(rf"\b{words}\b", gpu.name)), None)


@dataclass(frozen=True)
class Timing:
    gpu: GPU
    shape: Shape
    in_4_bits: bool
    with_vllm: bool
    at_best: bool
    teacher_passes: float = 0
    """A teacher's forward pass, in passes of the student."""

    def of_iteration(self, sequences: int, length: float) -> float:
        """Seconds to add a token to each sequence, which go on reading the weights and the KV cache."""
        shape = self.shape
        quantised = shape.quantised_weights(on_gpu=True) / shape.weights if self.in_4_bits else 0
        weights = self._weights_for(sequences) * (quantised * self._bytes_in_4_bits(sequences) + (1 - quantised) * 2)
        cache = sequences * shape.cache.of_sequence(round(length))
        seconds = (weights + cache) / (self._speed.bandwidth * 1e9) * (1.25 if self.at_best else 2.75)
        if self.with_vllm and self.gpu.capability == _TURING:  # its attention gets no tensor cores there
            seconds += cache * _QUERY_ROWS / (_T4_FLOAT32_TERAFLOPS * 1e12 * self._efficiency)
        return seconds + shape.layers * self._launching

    def of_passes(self, tokens: float) -> float:
        """Seconds for a forward pass over so many tokens."""
        return 2 * self._weights_for(1) * tokens / (self._speed.teraflops * 1e12 * self._efficiency)

    def _bytes_in_4_bits(self, rows: int) -> float:
        """The bytes moved for a 4-bit weight. Unpacking writes it in 16 bits, and reads it back."""
        if self.gpu.capability == _TURING:  # the fused kernel, until unpacking is as fast
            return 0.5 + 4 * min(rows / _FUSED_ROWS[self.at_best], 1)
        return 2 if self.at_best and self.gpu.capability >= 8.9 else 4.5  # from Ada on, the L2 cache can hold it

    @property
    def _efficiency(self) -> float:
        return 0.6 if self.at_best else 0.25

    @property
    def _speed(self) -> Speed:
        return speed_of(self.gpu) or _UNKNOWN[self.at_best]

    @property
    def _launching(self) -> float:
        """Seconds to start one layer's kernels. Without vLLM, Python starts each, and loops over the experts."""
        if self.with_vllm:
            return 0 if self.at_best else 0.0003
        return 0.0005 if self.at_best else 0.03 if self.shape.experts > 1 else 0.004

    def _weights_for(self, tokens: int) -> float:
        """The number of weights that so many tokens pass through: a mixture's idle experts do not count."""
        shape = self.shape
        idle_experts = max(shape.experts - tokens * shape.experts_per_token, 0)
        idle = idle_experts * 3 * shape.hidden * shape.mlp * shape.layers
        return max(shape.weights - shape.vision_weights - idle, shape.embedding_weights)
