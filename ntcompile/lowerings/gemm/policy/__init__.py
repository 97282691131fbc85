"""Which matmul kernel runs a call, and with which tiles."""
