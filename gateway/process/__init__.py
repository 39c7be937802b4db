"""The processes behind the commands: workers and a supervised Triton."""
