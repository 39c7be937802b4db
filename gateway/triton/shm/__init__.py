"""The shared memory through which large tensors reach Triton."""
