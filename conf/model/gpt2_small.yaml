# GPT-2 small's layers.
num_layers: 12
hidden_size: 768
num_attention_heads: 12
seq_length: 1024
micro_batch_size: 8
global_batch_size: 512
