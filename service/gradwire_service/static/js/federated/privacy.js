// The privacy that has been spent, against its budget.

import { badge, card, h, meter, stat } from "../dom.js";
import { number, plural, roundedUp } from "../format.js";

const shown = (epsilon) => (epsilon === null ? "unknown" : roundedUp(epsilon));

export function privacyCard(privacy) {
  const { epsilon, epsilon_unsampled, max_epsilon, delta, rounds, note } = privacy;
  const budget = max_epsilon === null ? "" : `of ${number(max_epsilon, 15)} `;
  return card(
    ["Privacy ", privacy.budget_spent && badge("budget spent", "warning")],
    h(
      "dl.facts",
      stat("ε spent", shown(epsilon), `${budget}at δ = ${number(delta)}, ${plural(rounds, "round")}`),
      epsilon_unsampled !== epsilon &&
        stat("ε against the owner", shown(epsilon_unsampled), "who sees the draws"),
    ),
    max_epsilon !== null && meter(epsilon ?? max_epsilon, max_epsilon, "Privacy budget spent"),
    h(
      "dl.facts",
      stat("Noise multiplier", number(privacy.noise_multiplier)),
      stat("Clip norm", number(privacy.clip_norm)),
    ),
    note && h("p.hint", `No ε: ${note}.`),
  );
}
