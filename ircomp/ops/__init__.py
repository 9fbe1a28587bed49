"""Each op's fields, verifier and text form, by family."""
