"""What fits float64: the sizes at which logits are taken for masks, such as -1e38, and are scaled down."""

UNCHANGED = 2e9  # Masks of up to this size fit float64 as they are.
LARGEST = 1e12  # Thousands of these still leave float64 some digits after the point.
NEVER = 1000  # nats by which an outcome is too unlikely ever to be drawn
# Each underflow takes at most 1e-308 from a root in plain numbers, which is lost in rounding beside this.
SMALLEST_PLAIN = 1e-280
