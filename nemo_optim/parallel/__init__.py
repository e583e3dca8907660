"""Which gradients count, over which process groups, and the collectives between them."""
