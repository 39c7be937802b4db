"""Goodput under more load than a model can take, beside Triton's port and HAProxy."""
