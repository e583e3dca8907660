path: null  # a text file, read as bytes; null is the English text in Python's pydoc_data.topics
val_fraction: 0.1  # held out from the end of the data
