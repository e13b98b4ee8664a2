"""`colo check`: a small copy of a model, trained with and without the plugin. Internal."""
