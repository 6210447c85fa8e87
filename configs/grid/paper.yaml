# The published data and split. The constraint knows only the endpoints.
task: grid
data:
  file: paper
model:
  hidden: [128, 128, 128]
  dropout: 0.2
loss:
  semantic: 4.0
trainer:
  epochs: 300
