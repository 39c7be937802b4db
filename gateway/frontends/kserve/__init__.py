"""KServe v2 over HTTP, as Triton's own port speaks it."""
