"""A checkpoint's files: tensors, whole and by name, and the state that seals them."""
