# Expert parallelism on eight GPUs with NVLink. Each holds whole experts, and an all-to-all sends tokens to them.
# Each GPU has a batch of its own, so the global batch is 8 x the per-device batch x the accumulation steps.
# On more machines, keep ep_degree at one machine's GPUs: all-to-alls over the network are slow.
# Sized for Qwen3-30B-A3B on 8 x H100, with rows of 4,096 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 1
num_processes: 8
colo:
  ep_degree: 8       # ranks that divide the experts; best if the number of experts is a multiple of it
  zero_stage: 3      # shards the other weights; with more GPUs than ep_degree, the experts too
  # cp_degree: 2     # for long sequences; pairs of ranks then share a batch, which halves the global batch
  # placement: auto  # CPU offload, if weights, gradients and optimizer state do not fit the GPUs
