"""The parts of `DistributedFusedAdam`: this rank's state, its state dicts and its options."""
