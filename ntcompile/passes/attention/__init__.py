"""What attention needs of a graph once it is an op: masks, heads, layouts and saved tensors."""
