# Hybrid sharding on two machines of eight GPUs: ZeRO-3 inside each, and one all-reduce a step between them.
# The model's weights, gradients and optimizer state must fit one machine. Launch it as two-machines.yaml shows.
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1  # the first machine's address
main_process_port: 29500
colo:
  zero_stage: 3
  zero_shard_degree: 8  # one machine
