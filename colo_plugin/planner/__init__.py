"""Estimates memory and speed from shapes alone, and picks a layout. Internal."""
