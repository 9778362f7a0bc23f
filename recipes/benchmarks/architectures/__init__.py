"""Whether the attention of every architecture in transformers and timm is measured rightly."""
