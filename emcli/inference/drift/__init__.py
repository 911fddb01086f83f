"""Tests of whether new rows still follow a saved fit, as docs/monitoring.md describes them.

`probabilities` maps rows to probabilities under the fit, and `tally` adds those up part by part.
`comparison` tests the sums. It consults `likelihood` and `quantiles`, which use a bounded sample.
"""
