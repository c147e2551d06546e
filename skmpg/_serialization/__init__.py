"""The stored format. ``schema`` lists the keys of a fit, and ``migrations`` reads older formats.

Keys keep the names under which they were stored, even where the code now uses another term.
"""
