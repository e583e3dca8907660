# Llama 3 8B's layers. The vocabulary is that of data.tokenizer.
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
num_query_groups: 8
normalization: rmsnorm
position_embedding_type: rope
rotary_base: 500000
activation: swiglu
bias: false
share_embeddings_and_output_weights: false
seq_length: 8192
micro_batch_size: 1
global_batch_size: 512
