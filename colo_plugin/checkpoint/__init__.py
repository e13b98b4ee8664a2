"""Reads and writes weights and optimizer state in any layout. Internal."""
