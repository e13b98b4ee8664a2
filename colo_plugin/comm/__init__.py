"""Groups of ranks and every collective. Internal."""
