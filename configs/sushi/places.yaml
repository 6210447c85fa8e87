# Each item's place as one number, which is easier to learn from than a bit for each place.
task: sushi
data:
  features: places
model:
  hidden: [256]
  dropout: 0.8
trainer:
  epochs: 30
