# A mixture of experts on eight GPUs with a fast link (NVLink). Each holds whole experts, and tokens travel to them.
# Each GPU has a batch of its own, so the global batch is 8 x the per-device batch x the accumulation steps.
# On more machines, leave ep_degree at the size of one: all-to-alls over the network are slow.
# Sized for Qwen3-30B-A3B on 8 x H100, with rows of 4,096 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 1
num_processes: 8
colo:
  ep_degree: 8       # ranks that share out the experts; shares are equal if it divides their number
  zero_stage: 3      # shards the other weights, and on more GPUs each expert over the ranks that hold it
  # cp_degree: 2     # for long rows; these ranks share a batch, which halves the global one
  # placement: auto  # if the model's state does not fit the GPUs
