"""One optimizer step over all axes. Internal."""
