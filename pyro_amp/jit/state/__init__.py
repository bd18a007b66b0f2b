"""Learning which Python state a function reads and writes, by watching it run."""
