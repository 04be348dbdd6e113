"""One folder an op: its options, spec, kernel, torch backend and one-call functions."""
