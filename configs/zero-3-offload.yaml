# ZeRO-3 with CPU offload, on four GPUs that are too small even together, such as an 8B model on 24 GiB each.
# GPU and host memory together must hold about 18 bytes per parameter.
# Sized for Llama 3 8B on 4 x RTX 4090, with rows of 1,024 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 8
num_processes: 4
colo:
  zero_stage: 3    # shards weights, gradients and optimizer state
  placement: auto  # offloads what still does not fit
