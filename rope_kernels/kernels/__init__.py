"""CuTe DSL kernels. They know nothing of torch, and only `rope_kernels.compiler` imports them."""
