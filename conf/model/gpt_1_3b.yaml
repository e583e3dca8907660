# The layers of the 1.3B GPT in NeMo's recipes.
num_layers: 24
hidden_size: 2048
num_attention_heads: 16
seq_length: 2048
micro_batch_size: 2
global_batch_size: 512
