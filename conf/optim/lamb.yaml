# Needs NVIDIA's apex and a GPU.
name: lamb
betas: [0.9, 0.999]
eps: 1e-6
weight_decay: 0.01
max_grad_norm: .inf  # LAMB's own clip is off: optim.max_norm is the only one
