"""JSON and YAML files: bytes to plain data that knows its lines, and back."""
