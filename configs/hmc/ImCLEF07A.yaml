task: hmc
data:
  name: ImCLEF07A
model:
  dropout: 0.4
  noise: 0.3
  ensemble: 3
trainer:
  epochs: 40
