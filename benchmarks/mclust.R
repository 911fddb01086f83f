# What an analyst would write in R: Rscript mclust.R FILE [TEST_FILE].
# Prints k, structure, BIC, the adjusted Rand index, and the mean log density of the test rows.
suppressMessages(library(mclust))
paths <- commandArgs(TRUE)
table <- read.csv(paths[1])
columns <- names(table) != "label"
set.seed(1)
fit <- Mclust(table[columns], verbose = FALSE)
rand_index <- if (all(columns)) NaN else adjustedRandIndex(fit$classification, table$label)
log_density <- NaN
if (length(paths) > 1) {
  test <- read.csv(paths[2])[columns]
  log_density <- mean(dens(
    data = test, modelName = fit$modelName, parameters = fit$parameters, logarithm = TRUE
  ))
}
cat(fit$G, fit$modelName, sprintf("%.6f", c(-fit$bic, rand_index, log_density)))
