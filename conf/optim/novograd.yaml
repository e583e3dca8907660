name: novograd
lr: 1e-2
betas: [0.95, 0.98]
eps: 1e-8
weight_decay: 0.001
