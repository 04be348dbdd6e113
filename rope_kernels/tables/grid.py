"""The (row, column) position of each patch of a batch of images."""

from collections.abc import Sequence

import torch

from rope_kernels.checks.options import integer


def grid_positions(
    grid_thw: torch.Tensor | Sequence[Sequence[int]], *, merge_size: int = 1, device: torch.device | str | None = None
) -> torch.Tensor:
    """The positions that `VisionRoPEForward` takes, for images and videos packed one after another.

    Args:
        grid_thw: The (frames, height, width) of each image, in patches. Frames repeat the grid. A tensor on a GPU
            is read back, which synchronizes.
        merge_size: Tokens run row by row through square blocks of this size: 1 for MoonViT, 2 for Qwen-VL.
        device: Where the result goes. By default that is the device of a `grid_thw` tensor, else the CPU.

    Returns:
        int64 `[tokens, 2]`, each a (row, column).

    Raises:
        TypeError: A size is not an integer.
        ValueError: An entry is not three positive sizes, or `merge_size` does not divide its height and width.

    Examples:
        >>> rk.grid_positions([(1, 2, 3)]).tolist()
        [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2]]
    """
    merge = integer("merge_size", merge_size)
    if isinstance(grid_thw, torch.Tensor):
        device, grid_thw = grid_thw.device if device is None else device, grid_thw.tolist()
    if not hasattr(grid_thw, "__len__"):
        raise TypeError(f"grid_thw must be a sequence of (frames, height, width), got {grid_thw!r}")
    parts = [torch.empty(0, 2, dtype=torch.int64, device="cpu")]
    for index, grid in enumerate(grid_thw):
        grid = grid.tolist() if hasattr(grid, "tolist") else grid
        if not hasattr(grid, "__len__") or len(grid) != 3:
            raise ValueError(f"grid_thw[{index}] must be (frames, height, width), got {grid!r}")
        frames = integer(f"the frames of grid_thw[{index}]", grid[0])
        height = integer(f"the height of grid_thw[{index}]", grid[1], multiple_of=merge)
        width = integer(f"the width of grid_thw[{index}]", grid[2], multiple_of=merge)
        patches = torch.cartesian_prod(torch.arange(height, device="cpu"), torch.arange(width, device="cpu"))
        blocks = patches.view(height // merge, merge, width // merge, merge, 2).transpose(1, 2)
        parts.append(blocks.reshape(-1, 2).repeat(frames, 1))
    return torch.cat(parts).to(device)
