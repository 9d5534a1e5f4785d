"""What users write: tensors, operations and transformations."""
