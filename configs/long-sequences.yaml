# Eight GPUs with a fast link (NVLink), when activations are what does not fit.
# It splits heads and features. For still longer rows, long-context.yaml splits the tokens.
# The global batch is 2 x the per-device batch x the accumulation steps.
# Sized for Llama 3 8B on 8 x H100, with rows of 65,536 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 1
num_processes: 8
colo:
  tp_degree: 4
  sequence_parallel: true  # also split the activations between the layers
  zero_stage: 1            # over the two replicas
