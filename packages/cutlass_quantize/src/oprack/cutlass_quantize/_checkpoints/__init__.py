"""Reading and writing quantized transformers checkpoints, with a module for each format."""
