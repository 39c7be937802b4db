"""`triton-gateway requests` and `replay`: print captured requests, and run them again."""
