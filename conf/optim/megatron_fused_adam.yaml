name: megatron_fused_adam
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: 0.1
bias_correction: true
adam_w_mode: true
capturable: false
master_weights: true
store_param_remainders: null
dtype: fp32
norm_type: 2
backend: auto
