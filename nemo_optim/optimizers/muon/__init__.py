"""The parts of `DistributedMuon`: its groups, the matrices in a weight, and its update rule."""
