task: hmc
data:
  name: seq_FUN
model:
  dropout: 0.5
  noise: 0.9
  ensemble: 3
trainer:
  epochs: 100
