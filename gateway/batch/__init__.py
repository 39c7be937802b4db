"""`triton-gateway batch`: scores a file through a running gateway.

`client`, `target`, `retries`, `pacing`, `sender` and `progress` know nothing of files.
"""
