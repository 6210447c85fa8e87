task: hmc
data:
  name: cellcycle_GO
model:
  dropout: 0.6
  noise: 0.5
  ensemble: 3
trainer:
  epochs: 60
