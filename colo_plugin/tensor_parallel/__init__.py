"""Splits a model over the tensor-parallel ranks. Internal."""
