"""Print what a bug report should carry: the versions, the GPUs, the folders, and what each plugin would serve."""

import argparse
import importlib
import os
import platform
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from multiprocessing import get_context
from pathlib import Path

import torch

import rope_kernels as rk
from rope_kernels import source
from rope_kernels.integrations.engines import settings, token_limits
from rope_kernels.runtime import cache, entries, prebuilt

PACKAGES = ("torch", "triton", *entries.DSL_PACKAGES, "cuda-python", "transformers")
# Each engine, and the group of entry points in which it looks for plugins.
ENGINES = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
VARIABLES = ("ROPE_KERNELS_", "CUTE_DSL_", "CUDA_VISIBLE_DEVICES", "VLLM_PLUGINS", "SGLANG_PLUGINS")


def main(options: argparse.Namespace) -> int:
    sections = {"Versions": _versions(), "GPUs": _gpus(), "Variables": _variables(), "Folders": _folders()}
    for title, lines in (sections | {name: _engine(name) for name in ENGINES}).items():
        print("\n  ".join([f"{title}:", *(list(lines) or ["none"])]), flush=True)
    return 0


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _versions() -> Iterator[str]:
    yield f"rope_kernels {rk.__version__}, source {source.digest()[: entries.RELEASE_DIGITS]}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield from (f"{name} {_version(name) or 'is not installed'}" for name in PACKAGES)
    yield f"torch's CUDA: {torch.version.cuda or 'none'}"


def _gpus() -> Iterator[str]:
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        default = "on" if gpu.name in token_limits.TIMED_GPUS else "off"
        yield (
            f"{index}: {gpu.name}, SM{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, "
            f"{gpu.total_memory / 2**30:.0f} GiB. The plugins' projections and norms are {default} by default."
        )


def _variables() -> Iterator[str]:
    return (f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(VARIABLES))


def _folders() -> Iterator[str]:
    for name, folder in {"prebuilt": prebuilt.named_folder(), "cache": cache.named_folder()}.items():
        yield f"{name}: {folder}: {_contents(folder)}" if folder else f"{name}: none"
    if (folder := cache.named_folder()) and os.path.isdir(folder) and not cache.is_private(folder.stat()):
        yield f"The cache is not used: {cache.NOT_PRIVATE}."


def _contents(folder: Path) -> str:
    try:
        paths = [path for path in folder.iterdir() if entries.is_ours(path) and path.suffix == entries.SUFFIX]
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    return ", ".join(f"{count} {kind}" for kind, count in Counter(map(_kind, sorted(paths))).items()) or "no kernels"


def _kind(entry: Path) -> str:
    release, arch, *_ = [*entry.name.split("-"), ""]
    if not source.digest().startswith(release):
        return "from another release"
    try:
        entries.read(entry)
    except entries.Miss as miss:
        return f"where {miss}"
    return f"for {arch}"


def _engine(name: str) -> Iterator[str]:
    if (version := _version(name)) is None:
        yield "It is not installed."
        return
    yield f"Version {version}."
    if not metadata.entry_points(group=ENGINES[name], name="rope_kernels"):
        yield "It cannot find the plugin, since rope_kernels has not been installed with pip."
    # A plugin changes its whole process, and an engine's import can end one.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        outcome = process.submit(_register, name)
        yield from [f"Its plugin failed: {outcome.exception()!r}"] if outcome.exception() else outcome.result()


def _register(engine: str) -> list[str]:
    os.environ[settings.SWITCH] = "1"
    plugin = importlib.import_module(f"rope_kernels.integrations.{engine}").plugin
    plugin.register()
    served = f"With {settings.SWITCH}=1 it would serve: {', '.join(plugin.installed) or 'nothing'}."
    return [served, *(f"Left: {name}: {reason}" for name, reason in plugin.report().left.items())]
