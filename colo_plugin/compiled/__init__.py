"""`torch.compile`, a layer at a time."""
