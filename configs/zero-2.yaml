# Eight GPUs that can each hold the weights, but not the optimizer state: an 8B model on 80 GiB, for example.
# The global batch is 8 x the per-device batch x the accumulation steps.
num_processes: 8
colo:
  zero_stage: 2  # gradients are reduced for every microbatch; if they fit whole, stage 1 reduces once a step
