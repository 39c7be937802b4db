"""The gateway beside Triton's HTTP port and a plain proxy, under wrk."""
