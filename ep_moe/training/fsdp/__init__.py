"""What `parallelize` adds to FSDP2, so that every gradient is that of one process."""
