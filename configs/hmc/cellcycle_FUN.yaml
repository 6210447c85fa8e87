task: hmc
data:
  name: cellcycle_FUN
model:
  dropout: 0.7
  noise: 0.5
  ensemble: 3
trainer:
  epochs: 100
