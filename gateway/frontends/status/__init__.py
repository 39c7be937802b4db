"""The routes that report on the gateway itself: health and metrics."""
