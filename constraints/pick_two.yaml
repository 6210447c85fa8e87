# Pick 2 of 5. 10 models.
exactly:
  k: 2
  n: [red, green, blue, black, white]
