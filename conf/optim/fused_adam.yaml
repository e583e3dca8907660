# Needs NVIDIA's apex and a GPU.
name: fused_adam
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: 0.1
