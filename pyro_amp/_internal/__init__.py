"""What every layer may use. Nothing here is public."""
