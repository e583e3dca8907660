name: adagrad
lr: 1e-2
