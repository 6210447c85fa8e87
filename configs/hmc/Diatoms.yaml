task: hmc
data:
  name: Diatoms
model:
  dropout: 0.4
  noise: 0.3
  ensemble: 3
trainer:
  epochs: 200
