# Logistic regression on R's mtcars: is the gearbox manual? Needs the packages curl and jsonlite.
url <- paste0(Sys.getenv("GRADWIRE_URL", "http://localhost:8750"), "/v1/sessions/mtcars")

send <- function(method, suffix, body) {
  # jsonlite keeps four decimals by default, which would round small gradients to zero.
  text <- jsonlite::toJSON(body, digits = I(17))
  handle <- curl::new_handle(customrequest = method, postfields = text)
  curl::handle_setheaders(handle, Authorization = paste("Bearer", Sys.getenv("GRADWIRE_API_KEY")))
  response <- curl::curl_fetch_memory(paste0(url, suffix), handle)
  reply <- jsonlite::fromJSON(rawToChar(response$content))
  if (response$status_code >= 300) stop(reply$detail)
  reply
}

x <- cbind(1, scale(mtcars[c("hp", "wt")]))
y <- mtcars$am
w <- c(0, 0, 0)
optimizer <- list(name = "sgd", lr = 5, momentum = 0.8)
invisible(send("PUT", "?if_exists=replace", list(optimizer = optimizer, parameters = list(w = w))))

for (step in 1:200) {
  gradient <- as.vector(crossprod(x, plogis(x %*% w) - y)) / length(y)
  w <- send("POST", "/step", list(gradients = list(w = gradient)))$parameters$w
}

by_glm <- unname(coef(glm(y ~ x - 1, family = binomial)))
cat(jsonlite::toJSON(list(gradwire = w, glm = by_glm), digits = 8), "\n")
