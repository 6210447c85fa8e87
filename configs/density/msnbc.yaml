# A wider RAT-SPN, fitted by full-batch EM.
task: density
data:
  name: msnbc
model:
  learner: rat_spn
  units: 20
trainer:
  epochs: 65
  batch_size: 100000
