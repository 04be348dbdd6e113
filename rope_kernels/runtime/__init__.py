"""The life cycle, the launch, the compiler and its cache, and tracing. Nothing here names an op."""
