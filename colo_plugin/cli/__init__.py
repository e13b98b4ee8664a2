"""The `colo` command. Internal."""
