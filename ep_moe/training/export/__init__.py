"""`export_pretrained` and `export_adapters`, which write folders that stock transformers and PEFT load."""
