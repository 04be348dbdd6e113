"""What `python -m rope_kernels` runs."""
