"""The search for the best non-degenerate optimum, and for k and the covariance structure.

`ModelSelection` screens the candidates and searches the leading ones again. For each candidate,
`Search` generates starts, runs them by successive halving, and improves the best optimum by split
and merge moves. `DegeneracyCheck` decides which optima are valid. `policy` has the constants.
Covariance shrinkage needs none of that but the moves, and has `ShrinkageSearch`.
"""
