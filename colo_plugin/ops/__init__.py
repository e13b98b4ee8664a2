"""The kernels of every layout: linear, embedding and loss, and their tensor-parallel collectives. Internal."""
