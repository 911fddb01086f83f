"""The self-contained HTML page of --report."""
