"""Dense and 2:4 sparse GPU matrix products, with the kernel chosen by a latency model."""
