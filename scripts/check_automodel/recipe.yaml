# A config for AutoModel's fine-tuning recipe, with a tiny Llama and mock data. The check overrides `optimizer._target_`.
seed: 0

optimizer:
  _target_: torch.optim.AdamW
  lr: 1.0e-2
  betas: [0.9, 0.95]
  eps: 1.0e-5
  weight_decay: 0.1

lr_scheduler:
  lr_decay_style: cosine
  lr_warmup_steps: 2
  min_lr: 1.0e-3

clip_grad_norm:
  max_norm: 0.1

step_scheduler:
  global_batch_size: 8
  local_batch_size: 2
  max_steps: 8
  ckpt_every_steps: 4

model:
  _target_: nemo_automodel.NeMoAutoModelForCausalLM.from_config
  torch_dtype: bfloat16
  attn_implementation: sdpa
  use_liger_kernel: false
  config:
    _target_: transformers.LlamaConfig
    architectures: [LlamaForCausalLM]
    vocab_size: 101  # odd, so that the ranks' shards differ in size
    hidden_size: 16
    intermediate_size: 32
    num_hidden_layers: 2
    num_attention_heads: 2
    max_position_embeddings: 16

distributed:
  strategy: fsdp2

dist_env:
  backend: gloo

checkpoint:
  enabled: true
  model_save_format: safetensors
  save_consolidated: false

loss_fn:
  _target_: nemo_automodel.components.loss.masked_ce.MaskedCrossEntropy

dataset:
  _target_: nemo_automodel.components.datasets.llm.mock.build_unpacked_dataset
  num_sentences: 128
  mean_len: 12
  std_len: 2
  max_sentence_len: 16
  vocab_size: 101

dataloader:
  _target_: torchdata.stateful_dataloader.StatefulDataLoader
  collate_fn: nemo_automodel.components.datasets.utils.default_collater
  shuffle: true
