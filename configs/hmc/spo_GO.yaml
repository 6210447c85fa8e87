# The networks alone, without calibration or trees.
task: hmc
data:
  name: spo_GO
model:
  calibrate: false
  trees: 0
  hidden: [512, 512]
  dropout: 0.6
  noise: 0.3
  ensemble: 3
trainer:
  epochs: 40
