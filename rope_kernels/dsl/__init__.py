"""CuTe DSL helpers that several kernels share. They know nothing of torch, and are imported only to compile."""
