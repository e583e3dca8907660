# Text, JSON Lines or Parquet files, a folder, a pattern, the prefix of a .bin and .idx pair, a list of these,
# or a blend such as [0.7, a, 0.3, b]. null is the English text in Python's pydoc_data.topics.
path: null
val_path: null  # validation data, in any form that path takes; null holds out val_fraction of path
text_key: text  # the field of a JSON Lines record, or the Parquet column; null reads JSON as plain text
tokenizer: bytes  # or a Hugging Face name, or a folder
val_fraction: 0.1  # held out from the end of the data
test_fraction: 0.0  # held out after that, and never read
reset_attention_mask: false  # true: a token attends only to its own document
reset_position_ids: false  # true: positions count from the start of each document
eod_mask_loss: false  # true: no loss for the prediction made at an end-of-document token
cache_dir: null  # for tokens; null is $NEMO_OPTIM_CACHE, or else ~/.cache/nemo-optim
