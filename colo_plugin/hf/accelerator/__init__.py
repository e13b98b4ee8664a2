"""The mixin for `accelerate.Accelerator`."""
