# For the yeast FunCat sets, when whole label sets count rather than their ranking: add --data.name.
# A mixture learns which labels go together, at some cost in AU(PRC).
task: hmc
model:
  hidden: [512, 128]
  dropout: 0.5
  noise: 0.4
  components: 8
trainer:
  epochs: 40
  lr: 0.004
