// The API reference.

import { isDark } from "./theme.js";

const SESSION = "/v1/sessions/{name}";

/** Creating comes first and deleting last, so that the examples work from top to bottom. */
function rank(operation) {
  const isSession = operation.get("path") === SESSION;
  if (operation.get("method") === "delete") return isSession ? 3 : 2;
  return isSession ? 0 : 1;
}

document.documentElement.classList.toggle("dark-mode", isDark());
// Without `validatorUrl: null`, Swagger UI would send this server's address to an online validator.
SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#reference",
  deepLinking: true,
  validatorUrl: null,
  tryItOutEnabled: true,
  operationsSorter: (a, b) => rank(a) - rank(b),
});
