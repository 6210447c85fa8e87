# BIO tags for three tokens. 13 models.
bio:
  length: 3
  tags: [O, B-PER, I-PER]
