# Ten starts of flexmix: Rscript flexmix.R FILE FAMILY K Y ON WEIGHTS_ON [SUBJECT]
# Prints the best log-likelihood, and the number of components that flexmix kept.
suppressMessages(library(flexmix))
given <- commandArgs(TRUE)
table <- read.csv(given[1], stringsAsFactors = TRUE)
terms <- function(names) if (names == "-") "1" else gsub(",", "+", names)
weights <- if (given[6] == "-") FLXPconstant() else FLXPmultinom(as.formula(paste("~", terms(given[6]))))
subject <- if (length(given) > 6) paste("|", given[7]) else ""
set.seed(1)
fit <- stepFlexmix(
  as.formula(paste(given[4], "~", terms(given[5]), subject)), data = table, k = as.integer(given[3]),
  model = FLXMRglm(family = given[2]), concomitant = weights, nrep = 10, verbose = FALSE
)
cat(logLik(fit), fit@k)
