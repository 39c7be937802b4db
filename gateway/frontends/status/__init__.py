"""The routes that report on the gateway itself: health, metrics, the status page and /docs."""
