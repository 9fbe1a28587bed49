"""What the compiler decided and measured, as data, as text and as a page."""
