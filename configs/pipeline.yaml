# Pipeline parallelism on four GPUs with a slow link (PCIe). Each holds a quarter of the layers, and sends little data.
# Each accumulation step is one microbatch. Use at least four microbatches per stage, to keep the stages busy.
# Sized for Llama 3 8B on 4 x RTX 4090, with rows of 1,024 tokens:
#   --lora --per_device_train_batch_size 1 --gradient_accumulation_steps 16
num_processes: 4
colo:
  pp_degree: 4
  # schedule: 1f1b        # gpipe, 1f1b, interleaved or zero-bubble; the default depends on the other settings
  # pp_cuts: [9, 18, 27]  # the first layer of each later stage; by default, stages get about equal work
