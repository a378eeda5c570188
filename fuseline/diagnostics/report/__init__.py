"""The result of `explain`: as data, as a table and as a page."""
