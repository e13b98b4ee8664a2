"""What runs as the launcher and the libraries are imported, before any model exists."""
