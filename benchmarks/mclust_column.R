# One column with a given k: Rscript mclust_column.R FILE COLUMN K. Prints the log-likelihood.
suppressMessages(library(mclust))
arguments <- commandArgs(TRUE)
values <- read.csv(arguments[1])[[arguments[2]]]
fit <- Mclust(values, G = as.integer(arguments[3]), verbose = FALSE)
cat(sprintf("%.6f", fit$loglik))
