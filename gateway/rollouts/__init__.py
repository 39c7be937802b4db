"""Takes a new version from shadow through its steps to done, or back. Its routing is an alias."""
