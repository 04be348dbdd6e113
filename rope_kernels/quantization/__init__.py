"""The formats of quantized outputs: their arithmetic in PyTorch, where their scales lie, and their tensors' checks."""
