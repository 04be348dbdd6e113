"""Times every op beside its peers. Run it with `python -m benchmark`."""
