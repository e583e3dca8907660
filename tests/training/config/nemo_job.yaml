# A very small job, laid out as NeMo's launcher lays out its files.
defaults:
  - _self_
  - optional tp_overlap@model.ub_tp_comm_overlap_cfg:

hydra:
  searchpath:
    - file:///opt/no-such-container/conf

run:
  name: small
  results_dir: ${base_results_dir}/${.name}
  time_limit: "0-00:10:00"

trainer:
  devices: 1
  num_nodes: 1
  accelerator: cpu
  precision: 32
  logger: False
  max_epochs: null
  max_steps: 4
  log_every_n_steps: 1
  val_check_interval: 2
  limit_val_batches: 2
  accumulate_grad_batches: 1
  gradient_clip_val: 0.7

exp_manager:
  explicit_log_dir: ${training.run.results_dir}/results
  exp_dir: null
  name: tiny_gpt
  create_wandb_logger: False
  wandb_logger_kwargs:
    name: ${training.run.name}
  resume_from_checkpoint: ${model.resume_from_checkpoint}
  create_checkpoint_callback: True
  checkpoint_callback_params:
    save_top_k: 3
    model_parallel_size: ${multiply:${training.model.tensor_model_parallel_size}, 1}

model:
  micro_batch_size: 2
  global_batch_size: ${sum:${.micro_batch_size},2}
  tensor_model_parallel_size: 1
  resume_from_checkpoint: null
  encoder_seq_length: 12
  max_position_embeddings: ${multiply:2, ${.encoder_seq_length}}
  num_layers: 2
  hidden_size: 16
  ffn_hidden_size: ${multiply:3, ${.hidden_size}}
  num_attention_heads: 2
  num_query_groups: ${.num_attention_heads}
  init_method_std: 0.05
  hidden_dropout: 0.1
  attention_dropout: 0.2
  apply_query_key_layer_scaling: True
  normalization: LayerNorm
  layernorm_epsilon: 1e-4
  activation: squared-relu
  openai_gelu: False
  share_embeddings_and_output_weights: False
  bias_activation_fusion: True
  native_amp_init_scale: 1024
  fp8: False
  fp8_margin: 0
  seed: 7
  nsys_profile:
    enabled: False
    ranks: [0]

  tokenizer:
    library: megatron
    type: GPT2BPETokenizer
    vocab_file: ${data_dir}/letters-vocab.json
    merge_file: ${data_dir}/letters-merges.txt

  data:
    data_impl: mmap
    splits_string: 70,20,10
    seq_length: 12
    num_workers: 2
    reset_position_ids: False
    data_prefix:
      - .25
      - ${data_dir}/a.jsonl
      - .75
      - ${data_dir}/b.jsonl

  optim:
    name: mcore_distributed_optim
    bucket_cap_mb: 200
    contiguous_grad_buffer: True
    lr: 1e-2
    weight_decay: 0.05
    betas:
    - 0.8
    - 0.9
    sched:
      name: CosineAnnealing
      warmup_steps: 1
      constant_steps: 0
      min_lr: 1e-3
