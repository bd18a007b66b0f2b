"""Capturing a loss and its gradients as one graph, and knowing when that graph is out of date."""
