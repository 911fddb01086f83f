# What an analyst would write in R: Rscript survreg.R FILE. Prints the Weibull's shape and scale.
library(survival)
table <- read.csv(commandArgs(TRUE)[1])
fit <- survreg(Surv(time, died) ~ 1, table, dist = "weibull")
cat(1 / fit$scale, exp(coef(fit)))
