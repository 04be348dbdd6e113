"""Validation of options and tensors. Every message names the argument, what was expected and what came."""
