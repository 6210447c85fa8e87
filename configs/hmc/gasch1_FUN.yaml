task: hmc
data:
  name: gasch1_FUN
model:
  dropout: 0.5
  noise: 0.6
  ensemble: 3
trainer:
  epochs: 50
