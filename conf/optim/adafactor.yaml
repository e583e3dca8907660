name: adafactor
weight_decay: 0.0
# Both off, so that the learning rate comes from optim.lr and optim.sched.
relative_step: false
scale_parameter: false
