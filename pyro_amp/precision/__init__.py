"""Which operations run in low precision, and the float16 loss scale."""
