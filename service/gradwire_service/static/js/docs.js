// The API reference.

import { isDark } from "./theme.js";

document.documentElement.classList.toggle("dark-mode", isDark());
// Without `validatorUrl: null`, Swagger UI would send this server's address to an online validator.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#reference", deepLinking: true, validatorUrl: null });
