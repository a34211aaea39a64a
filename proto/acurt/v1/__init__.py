"""The wire contract. Every file here but the .proto is generated: `python run.py proto`."""
