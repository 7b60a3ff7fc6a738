"""All that the package knows of transformers' insides and of the Hub. Importing it imports neither."""
