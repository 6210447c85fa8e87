# The networks alone, without calibration or trees.
task: hmc
data:
  name: cellcycle_GO
model:
  calibrate: false
  trees: 0
  hidden: [512, 512, 256]
  dropout: 0.5
  noise: 0.6
  ensemble: 2
trainer:
  epochs: 100
