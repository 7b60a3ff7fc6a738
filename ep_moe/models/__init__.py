"""The Engine's models: one short file for each family, over shared layers, and their loading. They only run forward."""
