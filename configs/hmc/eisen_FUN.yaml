task: hmc
data:
  name: eisen_FUN
model:
  dropout: 0.7
  noise: 0.5
  ensemble: 3
trainer:
  epochs: 100
