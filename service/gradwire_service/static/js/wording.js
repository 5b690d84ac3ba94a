// A session's events in words.

import { count, plural, setting } from "./format.js";

const MOST_NAMES = 8;
const LONGEST_VALUE = 120;

function value(given) {
  if (given?.omitted_bytes) return "a long value";
  const text = given === null ? "none" : setting(given);
  return text.length > LONGEST_VALUE ? `${text.slice(0, LONGEST_VALUE)}…` : text;
}

function members(cohort) {
  if (cohort === null) return "as in the settings";
  if (!Array.isArray(cohort)) return "many clients";
  return cohort.length > MOST_NAMES ? plural(cohort.length, "client") : cohort.join(", ") || "nobody";
}

const SOURCES = { checkpoint: "Imported from a checkpoint", backup: "Restored from a backup" };

const WORDS = {
  created: ({ source, forked_from }) =>
    source === "fork" ? `Forked from ${forked_from}` : (SOURCES[source] ?? "Created"),
  settings_changed: ({ changes }) =>
    Object.entries(changes)
      .map(([name, change]) => `${name}: ${value(change.old)} → ${value(change.new)}`)
      .join("; "),
  stepped: () => "Stepped by hand",
  parameters_set: () => "Parameters set",
  checkpoint_loaded: () => "Checkpoint loaded",
  rewound: ({ rewound_to }) => `Rewound to version ${count(rewound_to)}`,
  forked: ({ name }) => `Forked as ${name}`,
  exported: ({ file, exported_version }) =>
    `Exported a ${file}${exported_version == null ? "" : ` of version ${exported_version}`}`,
  round_closed: ({ round }) => `Round ${count(round)} closed by hand`,
  round_abandoned: ({ round, reason }) => `Round ${count(round)} abandoned: ${reason}`,
  cohort_set: ({ round, cohort }) => `Cohort of round ${count(round)} set: ${members(cohort)}`,
  cohort_drawn: ({ round, cohort }) => `Cohort of round ${count(round)} drawn: ${members(cohort)}`,
  token_created: ({ client }) => `Token issued to ${client}`,
  token_revoked: ({ client }) => `Token of ${client} revoked`,
  refused: ({ client, detail }) => `Refused ${client ?? "a client with no name"}: ${detail}`,
};

export const inWords = (event) => WORDS[event.type]?.(event) ?? event.type.replaceAll("_", " ");
