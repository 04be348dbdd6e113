"""The SM90 mainloop: TMA fills a ring of stages in shared memory, and `wgmma` multiplies them."""
