# Four GPUs that together cannot hold the whole of training: an 8B model on 24 GiB each, for example.
# The GPUs and the host need about 18 bytes a parameter between them.
# Sized for Llama 3 8B on 4 x RTX 4090, with rows of 1,024 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 8
num_processes: 4
colo:
  zero_stage: 3    # shard the weights too
  placement: auto  # and move to the host what still does not fit
