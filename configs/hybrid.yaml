# Hybrid sharding (HSDP) on two machines of eight GPUs: ZeRO-3 inside each, and one all-reduce per step between them.
# The model's weights, gradients and optimizer state must fit one machine. Launch it as two-machines.yaml shows.
# Sized for Llama 3 8B on 16 x H100, with rows of 8,192 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 1 --gradient_accumulation_steps 2
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1  # the first machine's address
main_process_port: 29500
colo:
  zero_stage: 3
  zero_shard_degree: 8  # the GPUs of one machine
