# Text or JSON Lines files, gzipped or not, a folder, a pattern, the prefix of a .bin and .idx pair, a list of
# these, or a blend such as [0.7, a, 0.3, b]. null is the English text in Python's pydoc_data.topics.
path: null
text_key: text  # the field of a JSON Lines record; null reads every file as plain text
tokenizer: bytes  # or a Hugging Face name, or a folder
val_fraction: 0.1  # held out from the end of the data
cache_dir: null  # for tokens; null is $NEMO_OPTIM_CACHE, or else ~/.cache/nemo-optim
