task: hmc
data:
  name: derisi_FUN
model:
  dropout: 0.7
  noise: 0.3
  ensemble: 3
trainer:
  epochs: 50
