"""The errors with which an op refuses a call."""

from math import gcd


class NotServedError(Exception):
    """The kernels do not serve this dtype, layout, alignment or device. Nothing was written.

    Each one raised is also a `TypeError`, `ValueError` or `RuntimeError`. The one-call functions use plain PyTorch on
    this error and on no other, and an engine can use its own code.

    Examples:
        >>> op = rk.ActivationForward("gelu_new", width=8).prepare("cpu")
        >>> try:
        ...     op.execute(torch.zeros(2, 8), out=torch.zeros(2, 8))
        ... except rk.NotServedError as error:
        ...     print(error)
        x must have dtype torch.bfloat16, got torch.float32
    """


class DTypeError(NotServedError, TypeError):
    pass


class LayoutError(NotServedError, ValueError):
    pass


class DeviceError(NotServedError, RuntimeError):
    pass


class ShapeError(ValueError):
    """A tensor's shape or place does not fit the op or the other tensors. Nothing was written."""


class AlignmentError(LayoutError):
    """A lower `alignment=` would accept this tensor."""

    @classmethod
    def of(cls, what: str, needed: int, value: int, narrowing: int = 1) -> "AlignmentError":
        return cls(
            f"{what} must be a multiple of {needed} bytes, got {value}: "
            f"align the tensor, or construct the op with alignment={max(2, gcd(needed, value) * narrowing)}"
        )
