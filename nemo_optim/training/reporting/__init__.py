"""Seeing a run: TensorBoard, Weights & Biases, the picture and the summary. Nothing here needs torch."""
