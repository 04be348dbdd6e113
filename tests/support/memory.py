"""Tensors with guard bytes, and comparisons down to the bit."""

import torch

POISON = 0x5B
GUARD_BYTES = 256
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def guarded(shape, dtype, device, strides=None, offset=0):
    """A poisoned view inside a larger poisoned buffer. `strides` and `offset` count elements."""
    strides = strides or torch.empty(shape, device="meta").stride()
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    size = (offset + span) * dtype.itemsize + 2 * GUARD_BYTES
    buffer = torch.full((size,), POISON, dtype=torch.uint8, device=device).view(dtype)
    return buffer.as_strided(shape, strides, GUARD_BYTES // dtype.itemsize + offset)


def bits(tensor):
    return tensor.view(INTEGERS[tensor.element_size()])


def awkward_values(tensor):
    """Fill with normal values, among them zeros of both signs, denormals and values whose products are denormal."""
    tiny = torch.finfo(tensor.dtype).tiny
    scales = torch.tensor([1.0] * 12 + [0.0, tiny / 4, tiny, 100.0], device=tensor.device)
    for part in tensor.split(1024):
        choice = torch.randint(len(scales), part.shape, device=tensor.device, dtype=torch.int32)
        part.copy_(torch.randn(part.shape, device=tensor.device) * scales[choice])
    return tensor


class Snapshot:
    """The whole buffers behind some tensors, as they are now."""

    def __init__(self, *tensors):
        buffers = [_whole_buffer(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)]
        self.live = {buffer.data_ptr(): buffer for buffer in buffers}
        self.saved = {address: buffer.clone() for address, buffer in self.live.items()}

    def before(self, tensor):
        saved = self.saved[_whole_buffer(tensor).data_ptr()].view(tensor.dtype)
        return saved.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def assert_unchanged(self, but=()):
        for tensor in but:
            if tensor is not None and tensor.numel():
                bits(self.before(tensor)).copy_(bits(tensor))
        for address, buffer in self.live.items():
            assert torch.equal(buffer, self.saved[address]), "a byte outside the outputs changed"


def assert_same_bits(actual, expected):
    """Any NaN equals any other, since devices differ in the payload that they produce."""
    assert actual.dtype == expected.dtype
    actual = actual.reshape(expected.shape)
    different = bits(actual) != bits(expected)
    if different.any():
        different &= ~(actual.float().isnan() & expected.float().isnan())
        where = different.nonzero()[:1].tolist()
        assert not where, f"{int(different.sum())} elements differ, first at {where[0]}"


def assert_within_ulps(actual, exact, ulps=1, floor=0.0):
    """Against float64 values. An overflow counts as the step after the largest finite value."""
    info = torch.finfo(actual.dtype)
    beyond = info.max * (1 + info.eps / 2)
    got, wanted = actual.reshape(exact.shape).double().clamp(-beyond, beyond), exact.double().clamp(-beyond, beyond)
    ulp = torch.exp2(wanted.abs().clamp(info.tiny, info.max).log2().floor()) * info.eps
    wrong = ~((got - wanted).abs() <= (ulps * ulp).clamp(min=floor)) & ~(got.isnan() & wanted.isnan())
    assert not wrong.any(), (
        f"{int(wrong.sum())} wrong, such as {got[wrong][:3].tolist()} for {wanted[wrong][:3].tolist()}"
    )


def _whole_buffer(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
