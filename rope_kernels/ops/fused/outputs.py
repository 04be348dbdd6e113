"""Where the fused kernel's results go, and their FP8 scales. `tensor` is 0, 1 or 2 for Q, K or V."""

from typing import Any

from cutlass import Float32, Uint32

from rope_kernels.dsl.fragments import fragment
from rope_kernels.dsl.heads import Heads, head_address
from rope_kernels.dsl.indices import locate_slot, read_slot
from rope_kernels.dsl.memory import load, offset
from rope_kernels.dsl.select import Condition, all_of, pick, where
from rope_kernels.ops.fused.spec import FusedSpec
from rope_kernels.spec import DType, Index


class HeadTargets:
    """Where a thread's heads go beside the cache.

    Attributes:
        own: The output of its tensor.
        heads: Their places there. Every second head of a gated Q is a gate, and has that place in `gate_out`.
    """

    def __init__(self, spec: FusedSpec, arguments: Any, tensor: Index, heads: Heads) -> None:
        self.spec, self.gate_out, self.tensor, self.heads = spec, arguments.gate_out, tensor, heads
        self.own = pick(tensor, [arguments.q_out, arguments.k_out, *[arguments.v_out] * spec.v_out])
        self.are_not_gates: list[Condition] = [True] * len(heads)
        if spec.q_gate:
            self.are_not_gates = [(Uint32(head) % 2 == 0) | (tensor != 0) for head, _ in heads]
            self.heads = [(where(tensor == 0, Uint32(head) // 2, Uint32(head)), exists) for head, exists in heads]

    def addresses(self, token: Index) -> list[Index]:
        return [
            head_address(pick(is_no_gate * 1, [self.gate_out, self.own]), token, head)
            for (head, _), is_no_gate in zip(self.heads, self.are_not_gates, strict=True)
        ]

    def is_plain(self, is_qk: Condition) -> Condition:
        """Whether `own` exists, and holds values that are not quantized."""
        if self.spec.v_out:
            return all_of(not self.spec.quantizes_q or self.tensor != 0, self.own.address != 0)
        return all_of(self.tensor == 1 if self.spec.quantizes_q else is_qk, self.own.address != 0)


class CacheRow:
    """A token's row of the cache. Construct it before the PDL wait, and call `read_slot` and `locate` after."""

    def __init__(self, spec: FusedSpec, arguments: Any, tensor: Index) -> None:
        self.spec, self.arguments, self.tensor = spec, arguments, tensor
        if spec.cache_dtype:
            k = arguments.k_cache
            own = pick(tensor, [k, k, arguments.v_cache])
            # Both caches have the same pages, and a choice of those would cost registers.
            self.cache = own._replace(page_size=k.page_size, page_size_reciprocal=k.page_size_reciprocal, slots=k.slots)

    def read_slot(self, token: Index) -> None:
        if self.spec.cache_dtype:
            self.slot = read_slot(self.arguments.slots, token)

    def locate(self) -> tuple[Condition, Index, Index]:
        """Whether this thread writes to the row, the row's address, and the stride of its heads.

        It is separate from `read_slot`, so that the thread's other loads need not wait for the slot.
        """
        if not self.spec.cache_dtype:
            return False, 0, 0
        cache, is_kv = self.cache, self.tensor != 0
        is_written, page, row = locate_slot(self.slot, cache, self.spec.padding_slot)
        start = offset(cache.address, (page, cache.page_stride), (row, cache.row_stride))
        return is_kv & is_written, start, cache.head_stride


class HeadScales:
    """The FP8 scale of each of a thread's heads. A tensor that is not quantized borrows another's, and drops it."""

    def __init__(self, spec: FusedSpec, arguments: Any, tensor: Index, heads: Heads) -> None:
        self.spec, self.arguments, self.tensor, self.heads = spec, arguments, tensor, heads
        count = spec.needs_fp8() * (len(heads) if spec.per_head_scales else 1)
        self.registers = [fragment(DType.FP32, 1) for _ in range(count)]

    def load(self) -> None:
        if not self.registers:
            return
        spec, tensor, arguments = self.spec, self.tensor, self.arguments
        q, k, v = arguments.q_scale, arguments.k_scale, arguments.v_scale
        scales = pick(tensor, [q or k, k, v]) if spec.quantizes_cache else q
        if not spec.per_head_scales:
            load(scales.address, self.registers[0], 4)
            return
        is_quantized = (spec.quantizes_q & (tensor == 0)) | (spec.quantizes_cache & (tensor != 0))
        for registers, (head, exists) in zip(self.registers, self.heads, strict=True):
            address = offset(scales.address, (Uint32(head) // Uint32(scales.group), scales.stride))
            load(address, registers, 4, is_quantized & exists)

    def values(self) -> list[Any]:
        """Each head's, or None."""
        values = [Float32(register[0]) for register in self.registers] or [None]
        return values * (len(self.heads) // len(values))
