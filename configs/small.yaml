# The port of a typical ColossalAI script: the default model and optimizer, in 1D on two ranks. That script multiplies
# its learning rate by the rank count, whereas optimizer.lr is used as given. The README runs this job in the other modes.
#   mpirun -np 2 build/vit_train --config configs/small.yaml

parallel:
  tp_size: 2
  num_microbatches: 4
