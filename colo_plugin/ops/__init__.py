"""What every layout shares: managed weights, and the tuned linear, embedding and loss. Internal."""
