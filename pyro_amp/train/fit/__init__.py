"""The training loop behind `SVI.fit`, and its parts."""
