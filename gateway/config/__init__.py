"""The settings, the sources they are read from, and the holder of their current value."""
