"""What `ep-moe plan` models: memory, traffic and time for each way to split the experts."""
