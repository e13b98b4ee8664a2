# Four GPUs that together cannot hold the whole of training: an 8B model on 24 GiB each, for example.
# The GPUs and the host need about 16 bytes a parameter between them. Pass --gradient_checkpointing.
num_processes: 4
colo:
  zero_stage: 3    # shard the weights too
  placement: auto  # and move to the host what still does not fit
