"""One spec's kernels on one device, and their launch."""

import re
import struct
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from rope_kernels.runtime import cache, compiler, devices, driver, schedule, tensor_maps
from rope_kernels.runtime.compiler import Variant
from rope_kernels.runtime.driver import staging
from rope_kernels.runtime.schedule import MAX_BLOCKS
from rope_kernels.spec import Index, Tiling


class Launcher:
    """Compiles and loads the variants, one for each of a spec's tilings."""

    def __init__(self, variants: Mapping[Tiling, Variant], device: torch.device) -> None:
        spec, _, self._parameters, pdl, _ = next(iter(variants.values()))
        self._device, self._index = device, device.index
        kernels = _load_all(variants, device)
        self._launch_kernel = driver.library().cuLaunchKernelEx
        steps = schedule.steps(spec, devices.sm_count(device))
        self._bounds = list(steps)[1:]
        self._steps = []
        for tiling, threads, prefetching, max_blocks in steps.values():
            layout, maps = self._layout(variants[tiling], kernels[tiling])
            per_token = spec.tiles(tiling).threads_per_token
            attributes = driver.attributes(pdl, tiling.cluster, struct.calcsize(layout))
            constants = driver.block_shape(threads, tiling.shared_bytes), attributes, prefetching, maps
            pack = struct.Struct(driver.LAUNCH_HEADER + layout).pack_into
            self._steps.append((kernels[tiling], pack, per_token, threads, max_blocks, *constants))
        self._last: tuple[Any, ...] = (0,) * 8

    def words(self, records: Mapping[str, Any]) -> list[Index]:
        return [word for role, record in self._parameters for word in records.get(role) or [0] * len(record._fields)]

    def launch(self, stream: devices.Stream, tokens: int, words: tuple[Any, ...]) -> None:
        index = self._index
        handle = devices.current_stream(index) if stream is None else devices.stream_handle(stream, self._device)
        if not tokens:
            return
        last_tokens, kernel, pack, blocks, block, attributes, prefetching, maps = self._last
        if tokens != last_tokens:  # an engine's layers share an op, and a step gives them all the same count
            step = self._steps[bisect_right(self._bounds, tokens)]
            kernel, pack, per_token, threads, max_blocks, block, attributes, prefetching, maps = step
            blocks = (tokens * per_token - 1) // threads + 1
            if blocks > max_blocks:
                if max_blocks == MAX_BLOCKS:
                    raise ValueError(
                        f"{tokens} tokens need {blocks} blocks, and a launch has at most {MAX_BLOCKS}: split them"
                    )
                blocks = max_blocks
            self._last = tokens, kernel, pack, blocks, block, attributes, prefetching, maps
        if maps:
            for encode, record in maps:
                words += (encode(*words[record]),)
        buffer, config, extra = staging.parts
        pack(buffer, 0, blocks, block, handle, attributes, tokens, prefetching, *words)
        if devices.current_device() == index:
            status = self._launch_kernel(config, kernel, None, extra)
            if status:
                self._recover(status, kernel)
        else:
            with torch.cuda.device(index):
                self._recover(self._launch_kernel(config, kernel, None, extra), kernel)

    def _layout(self, variant: Variant, kernel: object) -> tuple[str, list[tuple[Any, slice]]]:
        """The parameters as a `struct` format. And for each tensor map, its encoder and the words that it takes."""
        layout, maps = variant.layout, []
        roles = [role for role, record in self._parameters for _ in record._fields]
        for position, each in enumerate(variant.spec.tensor_maps(variant.tiling), start=len(layout)):
            padding = driver.parameter_offset(kernel, position, self._index) - struct.calcsize(layout)
            layout += f"{padding}x{tensor_maps.MAP_BYTES}s"
            first = roles.index(each.role)
            maps.append((tensor_maps.encoder(each, self._index), slice(first, first + roles.count(each.role))))
        return layout, maps

    def _recover(self, status: int, kernel: object) -> None:
        if status == driver.INVALID_CONTEXT:  # a thread gets its context from its first call to CUDA's runtime
            driver.library().cuCtxSetCurrent(driver.context(self._index))
            _, config, extra = staging.parts
            status = self._launch_kernel(config, kernel, None, extra)
        driver.check(status, "launch a kernel")


def _load_all(variants: Mapping[Tiling, Variant], device: torch.device) -> dict[Tiling, object]:
    """First those that no other process is compiling, so that ranks which start together share the work."""
    kernels = {}
    for tiling, variant in variants.items():
        with suppress(cache.Busy):
            kernels[tiling] = _load(variant, device, waits=False)
    return kernels | {
        tiling: _load(each, device, waits=True) for tiling, each in variants.items() if tiling not in kernels
    }


def _load(variant: Variant, device: torch.device, waits: bool) -> object:
    while True:
        with devices.as_device_error(device):
            artifact = compiler.artifact(variant, waits)
        (name,) = re.findall(r"\.entry (\w+)", artifact.ptx)
        try:
            return driver.load(artifact.cubin, name, device.index, variant.tiling.shared_bytes)
        except driver.UnloadableError as error:
            if not compiler.reject(variant, artifact, error):
                raise
