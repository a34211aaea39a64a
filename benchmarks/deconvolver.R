# One df = 50 fit of deconvolveR, on the estimates in a CSV file. Prints user and system
# seconds, and whether it failed.
suppressMessages(library(deconvolveR))
given <- commandArgs(trailingOnly = TRUE)
studies <- read.csv(given[1])
tau <- seq(as.numeric(given[2]), as.numeric(given[3]), as.numeric(given[4]))
P <- dnorm(outer(studies$estimate, tau, "-") / studies$se) / studies$se
Q <- scale(splines::ns(tau, 50), center = TRUE, scale = FALSE)
Q <- sweep(Q, 2, sqrt(colSums(Q^2)), "/")
# It may fail on a singular matrix once its search has ended. The time until then is what counts.
spent <- system.time(fit <- try(deconv(tau = tau, P = P, Q = Q, y = 1, n = nrow(P), family = "Binomial", c0 = 0)))
cat(spent[1], spent[2], as.integer(inherits(fit, "try-error")))
