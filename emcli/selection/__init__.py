"""Model selection: families, point masses, noise, the number of components and the starts."""
