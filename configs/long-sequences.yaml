# Eight GPUs with a fast link (NVLink), when activations are what does not fit.
# The global batch is 2 x the per-device batch x the accumulation steps.
num_processes: 8
colo:
  tp_degree: 4
  sequence_parallel: true  # also split the activations between the layers
  zero_stage: 1            # over the two replicas
