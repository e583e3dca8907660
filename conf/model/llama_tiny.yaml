# A Llama small enough for a laptop's CPU.
num_layers: 2
hidden_size: 64
ffn_hidden_size: 192
num_attention_heads: 4
num_query_groups: 2
normalization: rmsnorm
position_embedding_type: rope
activation: swiglu
bias: false
share_embeddings_and_output_weights: false
seq_length: 64
micro_batch_size: 12
global_batch_size: ${.micro_batch_size}
