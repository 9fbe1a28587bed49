"""Names that stored pickles refer to. New code does not use this package."""
