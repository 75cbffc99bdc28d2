"""What happens when a tensor or a graph is used while its memory may not be there."""
