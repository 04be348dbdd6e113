"""The arithmetic of every op in plain PyTorch: the torch backend."""
