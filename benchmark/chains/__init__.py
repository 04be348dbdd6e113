"""A decode layer in BF16 and FP8, as our projections and as a peer's GEMMs: `python -m benchmark.chains`."""
