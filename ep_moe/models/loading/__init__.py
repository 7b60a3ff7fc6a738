"""From a checkpoint's files to a model's weights and vocabulary."""
