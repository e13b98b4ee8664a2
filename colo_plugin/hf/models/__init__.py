"""What the plugin knows about transformers and peft models: their structure, methods and files."""
