"""Reading of files, pipes and DataFrames into typed, named columns.

A *source* is one input. It is split into *parts* of a few megabytes, which are parsed
independently. A *table* holds the parts of all sources. Decimal marks and total rows are resolved
once, from all the parts.
"""
