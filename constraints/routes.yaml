# Routes from home to work. 4 models.
graph_path:
  edges: [[home, park], [home, shop], [park, shop], [park, work], [shop, work]]
  source: home
  target: work
