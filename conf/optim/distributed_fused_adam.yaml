# docs/distributed.md describes these options, and the others that +optim.key=value can add.
name: distributed_fused_adam
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: 0.1
bias_correction: true
adam_w_mode: true
dtype: fp32
grad_sync_dtype: fp32
overlap_grad_sync: true
overlap_param_sync: false
bucket_cap_mb: 100
store_params: true
store_param_remainders: null
distributed_size: null
distribute_within_nodes: false
offload_fraction: 0.0
capturable: false
norm_type: 2
backend: auto
