# Small enough for a laptop's CPU.
num_layers: 2
hidden_size: 64
num_attention_heads: 4
seq_length: 64
micro_batch_size: 12
global_batch_size: ${.micro_batch_size}
