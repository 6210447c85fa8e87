task: hmc
data:
  name: Enron
model:
  dropout: 0.7
  noise: 0.0
  ensemble: 3
  trees: 200
trainer:
  epochs: 30
