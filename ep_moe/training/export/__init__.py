"""`export_pretrained`, which writes a folder that stock transformers loads."""
