"""The APIs that callers use. Each knows its wire format, and leaves the rest to the pipeline."""
