"""The mainloop that loads straight into `mma.sync` fragments. It runs on any architecture and any shape."""
