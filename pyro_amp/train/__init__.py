"""`SVI`, its training loop, chunked steps and checkpoints."""
