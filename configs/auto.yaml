# Every GPU of this machine, in the layout that the planner picks for the model and the batch. It says which and why.
#   accelerate launch --config configs/auto.yaml recipes/finetune.py --model NAME --data FILE
colo: {}
