task: grid
data:
  rows: 2
  cols: 2
  examples: 40
  file: null
  evidence: false
method: spl
seed: 0
model:
  hidden:
  - 2
  dropout: 0.1
  noise: 0.0
  q: local
  components: 1
  replicas: 1
  latents: 4
  ensemble: 1
  init_bias: true
  class_path: null
  init_args: {}
loss:
  semantic: 0.5
  entropy: 0.0
  in_parts: false
trainer:
  epochs: 2
  batch_size: 64
  lr: 0.01
  weight_decay: 0.1
  refit: false
  test: true
  accelerator: auto
  devices: 1
  precision: 32-true
search: []
