"""Lets a test state what Triton 2.73's front ends do differently. docs/kserve.md lists it."""

import os

NEWER_FRONT_ENDS = "NEWER_TRITON" in os.environ  # set by `make check-newer-triton`
