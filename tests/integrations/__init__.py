"""The hooks for transformers and PyG."""
