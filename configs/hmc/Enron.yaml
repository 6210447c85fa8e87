task: hmc
data:
  name: Enron
model:
  dropout: 0.7
  noise: 0.3
  ensemble: 3
trainer:
  epochs: 30
