"""The MLA prologue. A label is a kind of case, and then its heads."""

import rope_kernels as rk
from benchmark.suites.latent.concatenated import Concatenated, V4WithQuery
from benchmark.suites.latent.in_place import InPlace, V4Row

HEADS = (16, 128)

WORKLOADS = [
    *(Concatenated(label=f"Q concatenated, BF16, {heads} heads", heads=heads, quick=heads == 16) for heads in HEADS),
    *(
        Concatenated(label=f"Q concatenated, FP8, {heads} heads", heads=heads, cache_format=rk.StaticFP8())
        for heads in HEADS
    ),
    *(InPlace(label=f"Q in place, BF16, {heads} heads", heads=heads) for heads in HEADS),
    *(
        InPlace(label=f"Q in place, norm, v3.2, {heads} heads", heads=heads, norm="latent", cache_format="v3.2")
        for heads in HEADS
    ),
    V4Row(label="v4 row"),
    V4Row(label="v4 row, norm", norm="row"),
    *(V4WithQuery(label=f"v4 row, Q concatenated, {heads} heads", heads=heads) for heads in HEADS),
]
