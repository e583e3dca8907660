"""Which gradients count, over which process groups, and the collectives between them."""

from nemo_optim.parallel.gradients import reduce_data_parallel_grads, sum_sequence_parallel_grads

__all__ = ["reduce_data_parallel_grads", "sum_sequence_parallel_grads"]
