"""Process groups, gradient reductions and weight gathers, for data and model parallelism."""

from nemo_optim.parallel.gradients import reduce_data_parallel_grads, sum_sequence_parallel_grads

__all__ = ["reduce_data_parallel_grads", "sum_sequence_parallel_grads"]
