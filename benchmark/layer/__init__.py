"""A decoder layer without its attention, with weights that come from memory: `python -m benchmark.layer`."""
