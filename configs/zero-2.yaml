# ZeRO-2 on eight GPUs that each fit the weights but not the optimizer state, such as an 8B model on 80 GiB.
# The global batch is 8 x the per-device batch x the accumulation steps.
# Sized for Llama 3 8B on 8 x H100, with rows of 4,096 tokens:
#   --per_device_train_batch_size 1 --gradient_accumulation_steps 2
num_processes: 8
colo:
  zero_stage: 2  # reduces gradients after every microbatch; if they fit unsharded, stage 1 does it once per step
