# docs/muon.md describes these options, and the others that +optim.key=value can add.
name: muon
weight_decay: 0.1
# Muon, for the matrices inside the layers
momentum: 0.95
nesterov: true
ns_steps: 5
ns_dtype: null
adjust_lr_fn: match_rms_adamw
# Adam, for embeddings, the head and vectors
betas: [0.9, 0.95]
adam_eps: 1e-8
grad_sync_dtype: fp32
overlap_grad_sync: true
overlap_param_sync: false
backend: auto
