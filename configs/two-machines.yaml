# Two machines of eight GPUs. Run this on both, with --machine_rank 0 on the first and 1 on the second:
#   accelerate launch --config configs/two-machines.yaml --machine_rank 0 --main_process_ip ADDRESS_OF_THE_FIRST \
#     recipes/finetune.py --model NAME --data FILE --output_dir DIR FLAGS
# Both must see the model and the data, and share the output folder.
# Sized for Llama 3 8B on 16 x H100, with rows of 8,192 tokens:
#   --per_device_train_batch_size 1 --gradient_accumulation_steps 8
num_machines: 2
num_processes: 16           # on all machines together
machine_rank: 0
main_process_ip: 127.0.0.1  # replace it here, or with the flag
main_process_port: 29500
colo:
  tp_degree: 4   # within a machine, where the links are fast
  pp_degree: 2   # one stage on each machine, so that little crosses the network
  zero_stage: 1  # over the two data-parallel replicas
