"""Type inference, parsing and encoding of the columns of ``X``."""
