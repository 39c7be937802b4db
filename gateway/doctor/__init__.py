"""The `doctor` command, which checks a set-up and says how to fix it."""
