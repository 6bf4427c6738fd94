"""Child processes and threads that run code which may hang or crash. No process outlives its parent."""
